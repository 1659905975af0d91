"""Each way of writing a log, read into a Table. What the columns mean is decided elsewhere."""
