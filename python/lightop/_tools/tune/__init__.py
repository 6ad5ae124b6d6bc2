"""`lightop tune`: tries each tactic on a problem, and stores the best for the core to read."""
