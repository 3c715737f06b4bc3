"""Saving, opening and exporting datasets."""
