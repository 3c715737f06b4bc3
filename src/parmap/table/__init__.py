"""Columns, their types and their values. This layer knows Arrow and no processes.

    Python values --encode.infer--> Piece(array, kind) --join.conform--> stored array --decode.to_python--> values
                                         |                    ^
                                    join.join ... join.resolve (the feature of the whole column)

| job                                 | modules                                                     |
| the types that users see            | features, feature_types, dtypes                             |
| values into Arrow, with their facts | encode, scan, sorts, leaves, branches, plain, survey, kinds |
| choosing and changing a type        | join, rules, casting                                        |
| Arrow into values                   | decode, formatting, tensors                                 |
| images and sounds                   | media, media_encoding, images, audio                        |
| columns in memory and in files      | table, stores, mapped, orders                               |
"""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
