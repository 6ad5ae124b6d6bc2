"""Times lightop's ops beside their peers and the memory floor. docs/performance.md has the method."""
