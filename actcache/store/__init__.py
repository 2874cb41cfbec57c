"""The cache format: write, read and verify. Nothing here imports transformers or nnsight."""
