"""Calling a function on a run of a table's rows. Where the output goes is the caller's business.

table ─► strip.py ─► rows.py ─► the function ─► collect.py ─► Output
         values      what the                   what changed
         on demand   function sees
"""
