"""Maps an image to log-likelihoods and out-of-distribution scores."""
