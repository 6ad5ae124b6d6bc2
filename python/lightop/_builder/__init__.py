"""Turns the declarations into C++, and compiles an adapter against the installed framework."""
