"""Leaving out row groups by their statistics changes no row."""

from itertools import chain, product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from parmap import load_dataset


@pytest.mark.parametrize("values", [[1, 2, 3], [-0.0, 1.5, float("nan")], ["", "a", "é"]])
def test_a_filter_keeps_the_rows_that_it_keeps_in_memory(tmp_path, values):
    table = pa.table({"x": list(chain(*product([*values, None], repeat=2)))})
    pq.write_table(table, path := str(tmp_path / "pairs.parquet"), row_group_size=2)
    x = pc.field("x")
    conditions = [form for value in values for form in (x == value, x != value, x < value, x >= value, x.isin([value]))]
    conditions += [x.isin([values[0], None]), x.is_null(nan_is_null=True), x.is_valid()]
    for condition in chain(conditions, (~condition for condition in conditions)):
        stream = load_dataset("parquet", data_files=path, filters=condition, split="train", streaming=True)
        assert repr(list(stream)) == repr(table.filter(condition).to_pylist()), condition
