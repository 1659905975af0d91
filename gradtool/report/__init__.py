"""Results to text: tables, JSON, CSV and HTML."""
