"""Metrics, confidence intervals and audits of a fitted model on labelled images."""
