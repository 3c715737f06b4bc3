"""Reading rows, cells and columns."""
