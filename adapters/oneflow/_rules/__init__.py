"""The one layer that `optimize` restructures on OneFlow."""
