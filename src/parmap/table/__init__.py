"""Columns, their types and their values. This layer knows Arrow and no processes.

    Python values --infer--> TypedArray(array, stats) --conform--> stored array --to_python--> Python values
                                               |          ^
                                          merge_stats, resolve (the feature of the whole column)

Each folder imports only those below it.

| formatting/ | rows as NumPy arrays, tensors, pandas or Arrow tables                 |
| table.py    | named columns with their features                                     |
| storage/    | where a column's values are: in memory, in files, picked from another |
| convert/    | Python values into Arrow and back; choosing and changing a type       |
| codecs/     | single values: images, sounds, JSON text, other libraries' objects    |
| features/   | the types that users see                                              |
| arrow/      | Arrow's arrays and files                                              |
"""

from importlib import import_module

from parmap.released_names import provide_old_modules
from parmap.table.convert.decode import decode_values
from parmap.table.convert.encode import encode_values
from parmap.table.features.base import FeatureType

provide_old_modules(__name__)
FeatureType._encode_values, FeatureType._decode_values = encode_values, decode_values


def __getattr__(name: str) -> object:
    # `datasets.table` has this name too.
    return import_module("parmap.hf.handover").module_attribute(__name__, name)
