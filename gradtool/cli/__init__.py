"""The command line. Each command is a function in a module of the same name."""
