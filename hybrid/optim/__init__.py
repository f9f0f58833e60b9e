"""Anadromic gradient descent."""
