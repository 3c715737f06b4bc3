import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parmap import DataFileError, SchemaError
from parmap.table.table import Table, concat_tables


def chunked_table(sizes):
    starts = np.cumsum([0, *sizes]).tolist()
    chunks = [list(range(start, stop)) for start, stop in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    text = pa.chunked_array([[str(n) for n in chunk] for chunk in chunks], pa.string())
    return Table.from_arrow(pa.table({"n": pa.chunked_array(chunks, pa.int64()), "text": text}))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.data())
def test_any_chain_of_selections_and_joins_reads_like_a_list(sizes, data):
    table, rows = chunked_table(sizes), list(range(sum(sizes)))
    for _ in range(data.draw(st.integers(1, 4))):
        step = data.draw(st.sampled_from(["slice", "take", "concat", "pickle"]))
        if step == "slice":
            picked = range(len(rows))[data.draw(st.slices(len(rows)))]
            table, rows = table.select(picked), [rows[i] for i in picked]
        elif step == "take" and rows:
            picked = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=20))
            table, rows = table.select(np.array(picked, dtype=np.int64)), [rows[i] for i in picked]
        elif step == "concat":
            table, rows = concat_tables([table, table]), rows + rows
        else:
            table = pickle.loads(pickle.dumps(table))
    assert table.to_arrow().to_pydict() == {"n": rows, "text": [str(n) for n in rows]}
    assert [n for batch in table.batches() for n in batch["n"].to_pylist()] == rows
    assert [array[at].as_py() for array, at in (table.locate("n", i) for i in range(len(rows)))] == rows


def test_a_fingerprint_follows_values_names_and_order():
    table = chunked_table([4])
    others = [
        chunked_table([5]),
        table.select(np.array([1, 0, 2, 3])),
        table.select(range(3)),
        table.rename({"n": "m"}),
        table.rename({"n": "text", "text": "n"}),
        table.project(["n"]),
        Table.from_arrow(chunked_table([5]).to_arrow().slice(1)),
    ]
    assert table.fingerprint == chunked_table([4]).fingerprint
    assert len({other.fingerprint for other in [table, *others]}) == len(others) + 1


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_both_forms_of_arrow_file_open_and_a_cut_one_is_refused(writer, tmp_path):
    data, path = chunked_table([500]).to_arrow(), tmp_path / "a.arrow"
    with writer(path, data.schema) as file:
        file.write_table(data)
    assert Table.from_files([path, path]).read("n", range(499, 501)).to_pylist() == [499, 0]
    (tmp_path / "cut.arrow").write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DataFileError, match=r"cut\.arrow is not a whole Arrow file"):
        Table.from_files([tmp_path / "cut.arrow"])


def test_a_repeated_column_name_is_refused():
    with pytest.raises(SchemaError, match="'a' appears more than once"):
        Table.from_arrow(pa.table([[1], [2]], names=["a", "a"]))


def test_scattered_rows_of_many_small_tables_are_right_and_leave_the_pickle_small():
    rows = [{"cell": None if number % 7 == 0 else {"text": f"{number:0500}"}} for number in range(400)]
    whole = pa.Table.from_pylist(rows)
    table = concat_tables([Table.from_arrow(whole.slice(start, 4)) for start in range(0, 400, 4)])
    size = len(pickle.dumps(table))
    order = np.random.default_rng(0).integers(400, size=300)
    assert table.to_arrow(order).to_pylist() == [rows[number] for number in order]
    assert len(pickle.dumps(table)) < size + whole.nbytes / 10
