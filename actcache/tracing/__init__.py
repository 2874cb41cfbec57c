"""The live model: load it, encode prompts, share their prefixes, trace, extract."""
