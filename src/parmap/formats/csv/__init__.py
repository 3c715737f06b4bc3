"""CSV and its relatives."""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
