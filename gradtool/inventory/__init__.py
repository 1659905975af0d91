"""Lists a folder once, and gives each file and subfolder a role from its name."""
