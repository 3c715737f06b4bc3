"""Rows by position. The public classes hold signatures and docstrings, and the work is in the folders.

Each line imports only those below it.

| combining.py           | `concatenate_datasets` and the other functions of several datasets |
| dataset.py             | `Dataset` and `DatasetDict`, and the ways to make one              |
| *methods.py, column.py | their other methods, a file for each group                         |
| io/                    | saving, loading and exporting                                      |
| ops/                   | what the other methods do to a table                               |
| compute/, base.py      | `map`, `filter` and all else that runs on workers; the state       |
| access/                | reading rows                                                       |
"""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
