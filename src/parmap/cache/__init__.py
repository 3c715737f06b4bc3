"""The result store. Temporary results and cache entries are written in the same way; only an entry has a key.

worker:  Output ─► segments.py ─► Commit
parent:  Commit ─► entry.py's journal ─► settling.py ─► Result ─► entry.py's manifest ─► assembly.py ─► Table
"""
