"""Arrow's arrays and files, with no notion of features."""
