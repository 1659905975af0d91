"""Finds where two runs first differ, and which settings separate a sweep's healthy runs from its failed ones.

It takes Runs and returns plain data. The sentences are in report/.
"""
