"""The tape of a step's calls, its replay, and the tracer that finds where a NaN is born."""
