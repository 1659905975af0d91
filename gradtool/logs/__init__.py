"""Reads training logs.

`formats` parses a file into a `Table` of named columns. A dialect applies what is known about the program that
wrote it. `interpretation` picks the columns and steps, and gives a `Log`. `search` chooses among a folder's logs.
"""
