"""Feed-forward blocks on float weights: dense, gated, and mixtures of experts."""
