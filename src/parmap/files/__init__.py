"""Local and remote bytes. Each worker imports this package, so all that is slow to import stays in its modules."""

from parmap.files.datafile import DataFile

__all__ = ["DataFile"]
