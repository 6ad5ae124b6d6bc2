"""What the tests are built from: the oracle, the op specs, and a driver for each framework."""
