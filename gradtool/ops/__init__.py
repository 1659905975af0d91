"""The operations on whole dumps: clip, combine, compare, convert, describe and locate."""
