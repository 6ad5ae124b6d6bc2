"""The part of `optimize` that is the same on every framework."""
