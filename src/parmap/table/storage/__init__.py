"""Where a column's values are."""
