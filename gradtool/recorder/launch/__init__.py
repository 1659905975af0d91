"""`gradtool run`: starts a command, and a recorder in each of its Python processes that trains."""
