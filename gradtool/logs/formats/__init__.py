"""One parser for each file format of logs. Each fills a Table, and leaves the columns' meaning to others."""
