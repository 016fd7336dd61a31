"""Samples to columns, and columns to batches. Nothing here knows of processes."""
