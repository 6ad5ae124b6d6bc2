"""`quantize`, for any framework: which layers to leave, and how the others are replaced."""
