"""Computes a simple function for many rows at once, without calling it.

A *formula* is a function whose bytecode holds only operations that have no effect beside their value: reading and
setting columns, arithmetic, comparisons, branches and the methods of `str`. For such a function a call costs several
times what its operations do.

    reading.py      function -> Formula, or None
    machine.py      runs a Formula's instructions on vectors, and splits the rows where they branch
    operations.py   what each operation does to each type of value, with numbers.py and texts.py
    shortcut.py     takes a table through the machine in chunks, and stores the results

Each operation gives just what Python would, or raises `NeedsCallsError`: at an overflow, a division by zero, a type
that it does not know. Nothing has happened by then, so the function is called for those rows as for any other.
"""
