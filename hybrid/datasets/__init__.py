"""Readers of label, context and evidence tables."""
