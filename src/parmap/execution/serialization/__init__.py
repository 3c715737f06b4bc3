"""Carrying a function to a worker with its meaning intact."""
