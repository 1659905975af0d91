"""What lies in a folder: one walk, and one table of names that gives each file and folder its role."""
