"""C++ that all three adapters compile in."""
