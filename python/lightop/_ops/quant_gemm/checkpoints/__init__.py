"""Quantised expert weights: reading checkpoints, and the packed form. It needs NumPy and no framework."""
