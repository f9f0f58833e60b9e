"""Pretrained networks that map images to features."""
