"""Columns past the 2 GiB that one Arrow array's offsets reach. All chunks share one buffer, so the input is small."""

import numpy as np
import pyarrow as pa
import pytest

from parmap import Dataset

ROW_BYTES = 1 << 19
CHUNK_ROWS = 16
CHUNKS = 260


@pytest.mark.parametrize("kind", ["text", "list"])
def test_a_column_past_2_gib_survives_a_shuffle_and_a_map(kind):
    texts = [f"{index:x}" * ROW_BYTES for index in range(CHUNK_ROWS)]
    chunk = pa.array(texts if kind == "text" else [[text] for text in texts])
    size = CHUNK_ROWS * CHUNKS
    assert size * ROW_BYTES > 2**31
    ds = Dataset(pa.table({"big": pa.chunked_array([chunk] * CHUNKS), "id": np.arange(size)})).shuffle(seed=0)

    def text_of(row):
        return row["big"] if kind == "text" else row["big"][0]

    out = ds.map(lambda row: {"mark": int(text_of(row)[-1], 16), "size": len(text_of(row))})
    order = np.random.default_rng(0).permutation(size)
    assert out["id"] == order.tolist()
    assert out["mark"] == (order % CHUNK_ROWS).tolist()
    assert out.unique("size") == [ROW_BYTES]
    assert text_of(out[-1]) == text_of(out.sort("id")[int(order[-1])]) == texts[order[-1] % CHUNK_ROWS]
