"""Python values into Arrow and back, and the choice of a column's type."""
