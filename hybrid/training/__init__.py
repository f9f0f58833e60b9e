"""Fits the heads, the OOD scorer and the calibration parameters, and validates the result."""
