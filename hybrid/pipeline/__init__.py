"""Joins the stages from image to verdict, and loads and saves models."""
