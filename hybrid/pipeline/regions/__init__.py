"""Selects the regions of an image that are classified.

`proposer` defines the `RegionProposer` protocol, `registry` lists its implementations, and `roi_features`
turns their proposals into features.
"""
