"""An output folder: which of its files are logs, which belong together, and which tells most."""
