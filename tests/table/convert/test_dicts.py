import pytest

from parmap.table.convert.decode import each_row


@pytest.mark.parametrize("width", [1, 2, 3000])
def test_rows_have_each_columns_value_under_any_name_and_in_order(width):
    columns = {f"'{{ {index}": [index, -index] for index in reversed(range(width))}
    rows = [list(row.items()) for row in each_row(columns)]
    assert rows == [[(name, values[row]) for name, values in columns.items()] for row in (0, 1)]


def test_no_column_gives_no_row():
    assert list(each_row({})) == []
