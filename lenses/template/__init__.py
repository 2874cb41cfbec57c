"""The template lens: whole words, read from any stage."""
