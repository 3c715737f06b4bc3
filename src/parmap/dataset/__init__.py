"""Rows by position: a thin `Dataset` over one module per operation."""
