"""The float64 oracle: exact arrays, formulas that differentiate themselves, and the bounds on their errors."""
