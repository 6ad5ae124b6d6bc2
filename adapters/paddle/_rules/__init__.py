"""The one layer that `optimize` restructures on Paddle, and the sizes from which its fusions pay."""
