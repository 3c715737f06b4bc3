"""Items, results and exceptions on their way between processes."""

import io
import pickle
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.serialization.picklers import SERIALIZERS, Packing, dump
from parmap.introspect.findings import type_name


def dumps_value(value: object) -> bytes:
    """Serialize an item, a result or an exception with the first serializer that takes it."""
    for serializer in SERIALIZERS:
        file, packing = io.BytesIO(), Packing()
        try:
            dump(serializer, value, file, packing)
        except Exception as error:
            failure = error
        else:
            return file.getvalue()
    culprit = f"A {type_name(type(packing.recent[-1]))}" if packing.recent else "A value"
    raise SerializationError(f"{culprit} cannot travel between processes: {failure}") from failure


def loads_value(data: bytes) -> Any:
    """Load what `dumps_value` wrote."""
    return pickle.loads(data)
