"""Whole jobs, from files to a saved result: their inputs, the jobs, and other systems behind HF's methods."""
