"""Formats and exports results, as text, HTML and machine-readable records."""
