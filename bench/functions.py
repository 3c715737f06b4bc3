"""The functions that are mapped. Workers of every system import this module, so it imports little.

Each comes in two spellings of the same work: on a row, as HF's users write it, and on the one value that it reads,
for the systems whose interface is columns.
"""

import io
import os
from functools import cache
from typing import Any

Row = dict[str, Any]


def identity(row: Any) -> Any:
    return row


def lower(row: Row) -> Row:
    return {"lowered": row["context"].lower()}


def lower_value(context: str) -> str:
    return context.lower()


def short_title(row: Row) -> bool:
    return len(row["title"]) < 12


def short_title_value(title: str) -> bool:
    return len(title) < 12


def double(row: Row) -> Row:
    return {"doubled": row["label"] * 2}


def double_value(label: int) -> int:
    return label * 2


def spin(row: Row) -> Row:
    return {"total": spin_value(row["steps"])}


def spin_value(steps: int) -> int:
    total = 0
    for step in range(steps):
        total += step * step % 7
    return total


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(os.environ["BENCH_TOKENIZER"])


def tokenize(batch: Row) -> Row:
    return tokenize_values(batch["context"])


def tokenize_values(contexts: list[str]) -> Row:
    encodings = _tokenizer().encode_batch(contexts)
    return {"input_ids": [one.ids for one in encodings], "attention_mask": [one.attention_mask for one in encodings]}


def brightness(row: Row) -> Row:
    return {"brightness": brightness_value(row["image"])}


def brightness_value(image: Any) -> int:
    if isinstance(image, dict):  # Only parmap and HF decode an image column themselves.
        from PIL import Image

        image = Image.open(io.BytesIO(image["bytes"]))
    return sum(image.convert("L").reduce(16).tobytes())


def embed(row: Row) -> Row:
    return {"embedding": embed_value(row["number"])}


def embed_value(number: int) -> Any:
    import numpy

    return numpy.full(256, number, dtype=numpy.float32)


def add_system_message(row: Row) -> Row:
    return {"chat": add_system_message_value(row["messages"])}


def add_system_message_value(messages: list[Row]) -> list[Row]:
    turns = [{"role": message["role"], "content": message["content"].strip(".")} for message in messages]
    return [{"role": "system", "content": "Answer briefly."}, *turns]


async def ask(row: Row) -> Row:
    return {"answer": await ask_value(row["number"])}


async def ask_value(number: int) -> int:
    import asyncio

    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["BENCH_PORT"]))
    writer.write(b"GET /%d HTTP/1.0\r\n\r\n" % number)
    response = await reader.read()
    writer.close()
    return int(response.rpartition(b"\n")[2])
