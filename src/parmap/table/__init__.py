"""Columns, their types and their values. This layer knows Arrow and no processes.

    Python values --encode.infer--> Piece(array, kind) --join.conform--> stored array --decode.to_python--> values
                                         |                    ^
                                    join.join ... join.resolve (the feature of the whole column)

`features` holds the types that users see, `casting` changes a stored column's type, and `media` fetches and decodes.
"""
