"""Extraction: check a job, trace what the cache lacks, and store it."""
