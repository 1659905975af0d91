"""Diagnoses a Run: rules turn its signals into events, and a ranking picks the verdict. No I/O and no wording."""
