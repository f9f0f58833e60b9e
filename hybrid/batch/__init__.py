"""Batch classification: resumable output, and feature extraction locally or on a Ray cluster."""
