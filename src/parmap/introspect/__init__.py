"""The walk of a function: all that it depends on, for the cache key, the serializer probe and error messages.

A *trail* is the path from a root to an object. An object is *owned* if it is the user's own data, and not the inner
state of a library's object. It is *guessed* if only `eval` or `globals()` could lead to it. A part of a walk is *blind*
if it holds an object that cannot be hashed.
"""

from parmap.introspect.findings import Findings, function_name
from parmap.introspect.state import UNCHECKED, StateWatch, state_reason, state_warning
from parmap.introspect.walker import walk

__all__ = ["UNCHECKED", "Findings", "StateWatch", "function_name", "state_reason", "state_warning", "walk"]
