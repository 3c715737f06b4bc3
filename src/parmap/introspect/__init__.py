"""The walk of a function: all that it depends on, for the cache key, the serializer probe and error messages."""

from parmap.introspect.findings import Findings, function_name
from parmap.introspect.state import UNCHECKED, StateWatch, state_reason, state_warning
from parmap.introspect.walker import walk

__all__ = ["UNCHECKED", "Findings", "StateWatch", "function_name", "state_reason", "state_warning", "walk"]
