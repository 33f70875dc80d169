"""The `recommend` command: one module for each subcommand."""
