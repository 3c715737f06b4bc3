"""Rows in sequence.

IterableDataset ─► plan.py ─► cursor.py ─► iteration.py ─► rows
                   a tree of  each step's  │
                   steps/ on  iterator,    ├─► stage.py, engine.py, job.py: functions, here or on workers
                   sources/   and state    ├─► splitting.py, loaders.py: ranks and torch's loader
                                           └─► state.py: state_dict

A source is a list of *blocks*, which a reader gives in *chunks*. A cursor hands out *runs* of rows (`RowRun`) that know
the state after each. A step that only works on the rows it is given (`map`, `cast`) is an *operation*, which becomes a
*kernel* in the process that runs it. Successive operations run together as a *stage*.
"""

from parmap.released_names import provide_old_modules
from parmap.stream.combining import concatenate_streams, interleave_streams, split_stream_by_node
from parmap.stream.iterable_dataset import IterableDataset, stream_from_files, stream_from_hf, stream_from_table
from parmap.stream.iterable_dataset_dict import IterableDatasetDict

provide_old_modules(__name__)

__all__ = [
    "IterableDataset",
    "IterableDatasetDict",
    "concatenate_streams",
    "interleave_streams",
    "split_stream_by_node",
    "stream_from_files",
    "stream_from_hf",
    "stream_from_table",
]
