"""One parser for each file format of logs. Each fills a Table, and does not interpret the columns."""
