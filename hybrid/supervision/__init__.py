"""Converts posteriors to verdicts, and makes every rejection."""
