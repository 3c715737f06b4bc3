"""The result store. Temporary results and cache entries are written in the same way; only an entry has a key.

caller:  Key ─► lookup.py ─► a whole Result, the commits of an unfinished entry, or nothing
worker:  Output ─► segments.py ─► Commit
caller:  Commit ─► entry.py's journal ─► unifying.py ─► Result ─► entry.py's manifest ─► assembly.py ─► Table
"""
