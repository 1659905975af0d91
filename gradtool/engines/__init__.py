"""All arithmetic on tensor values. Two engines do it: native (C, on the CPU) and torch (CPU or CUDA).

Terms used throughout:

- span: at most `summary.SPAN` consecutive elements of one tensor. Every statistic is computed per span, then merged.
- chunk: consecutive spans of one dtype, which an engine processes in one call.
- code: the bit pattern of a stored value. To decode is to convert codes to float64, and to encode is the reverse.

`compare`, `combine` and `describe` each have a C kernel in c/, and a general version in array_*.py that runs on
numpy or torch. The general version serves the torch engine, and the dtypes and magnitudes that the kernel leaves
out.
"""
