"""`lightop check`: a quick conformance pass on the user's own device and framework."""
