"""What the families' rules are built from. No fused class lives here, so pickles never name these files."""
