"""Size limits on input files, which bound the time and memory that a damaged or hostile file can take."""

HEADER_BYTES = 100_000_000  # as in the safetensors library
NESTING = 127  # likewise
INDEX_BYTES = 64_000_000
TENSORS = 1_000_000  # in one header or index
RANK = 64
JSON_VALUES = 8 * TENSORS  # bounds what parsing can allocate
FOLDER_DEPTH = 8
PICKLE_BYTES = 32_000_000  # in a torch.save file: about 200,000 tensors
DISTCP_BYTES = 256_000_000  # a distributed checkpoint's metadata: over a million slices
PICKLE_DEPTH = 1000  # as deep as Python itself can pickle
# Views can repeat their storage. A file's tensors may total EXPANSION times its size, plus EXPANDED_BYTES.
EXPANSION = 64
EXPANDED_BYTES = 16 << 30
