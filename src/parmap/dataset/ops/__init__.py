"""What the methods of `Dataset` do to a table, apart from `map` and `filter`."""
