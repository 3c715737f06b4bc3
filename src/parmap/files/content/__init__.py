"""Knows local files by their bytes, so that a file which was only touched or copied back counts as unchanged.

`digests.py` reads a file once and remembers its digest. On that, `stamps.py` builds what a record says of a file that
a function read, and `aliases.py` the name under which a large source enters a key.
"""
