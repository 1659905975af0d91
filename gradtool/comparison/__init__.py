"""Where two runs part, and which runs of a sweep lived. It takes Runs, and gives plain data for report/ to word."""
