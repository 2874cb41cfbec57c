"""The live model: load it, encode prompts, pack them into one batch, and trace that."""
