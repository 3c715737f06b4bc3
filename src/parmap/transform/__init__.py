"""Calling a function on a range of a table's rows. Where the output goes is the caller's business.

`mapper.py` takes the rows through these files, a chunk at a time:

    table ─► chunks.py ─► rows.py ─► the function ─► copies.py ─► collect.py ─► Output
             values       what the                   a copy of    what changed
             on demand    function sees              each output
"""
