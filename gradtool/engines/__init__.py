"""A chunk in, a Summary or a new chunk out: native (C) and torch (CPU, CUDA)."""
