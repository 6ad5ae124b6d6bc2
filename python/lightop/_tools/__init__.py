"""The `lightop` command, and a module or a package for each of its subcommands."""
