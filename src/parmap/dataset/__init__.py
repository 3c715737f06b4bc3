"""Rows by position: a thin `Dataset` over one module per operation."""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
