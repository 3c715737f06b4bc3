"""The messages between the caller and a worker. A worker gives one reply to each, whatever the backend.

    caller                          worker
    LOAD     the job                READY  | UNLOADABLE (the serializer's fault) | FAILED (setup's fault)
    RUN      a task                 DONE   | FAILED
    RELEASE  close the job          READY  (a warm worker then waits for the next job)
    STOP     close everything       READY  (the caller then kills it)

A worker without the caller's disk may first reply QUESTION, any number of times, and gets an ANSWER to each.
Where a worker has logged something, it sends LOGGED, which holds the records and the real reply.
"""

import io
import pickle
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.serialization.picklers import SERIALIZERS, Packing, dump
from parmap.introspect.findings import type_name

LOAD, RUN, ANSWER, RELEASE, STOP = b"L", b"T", b"A", b"X", b"S"
READY, DONE, FAILED, UNLOADABLE, QUESTION, LOGGED = b"R", b"D", b"F", b"U", b"Q", b"G"


def encode(tag: bytes, body: object = None) -> bytes:
    """Return a message: one of the tags above, and then its body."""
    return dumps_value(body, tag)


def decode(message: bytes) -> Any:
    """Return the body of a message."""
    return pickle.loads(memoryview(message)[1:])


def dumps_value(value: object, prefix: bytes = b"") -> bytes:
    """Serialize an item, a result or an exception with the first serializer that takes it, for `pickle.loads`."""
    for serializer in SERIALIZERS:
        file, packing = io.BytesIO(), Packing()
        file.write(prefix)
        try:
            dump(serializer, value, file, packing)
        except Exception as error:
            failure = error
        else:
            return file.getvalue()
    culprit = f"A {type_name(type(packing.recent[-1]))}" if packing.recent else "A value"
    raise SerializationError(f"{culprit} cannot travel between processes: {failure}") from failure
