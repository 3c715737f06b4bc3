"""What a notebook shows for a dataset: its first rows as they are stored. No media are fetched, no transform runs."""

import reprlib
from html import escape

from parmap.dataset.base import DatasetBase

_ROWS = 5
_COLUMNS = 30
_CHARACTERS = 120


def dataset_html(dataset: DatasetBase, title: str = "Dataset") -> str:
    names = dataset._names()
    features = dataset._features()
    shown = names[:_COLUMNS]
    header = "".join(
        f"<th>{escape(name)}<br><small>{_cell(repr(features.get(name, '')))}</small></th>" for name in shown
    )
    rows = "".join(
        f"<tr><th>{index}</th>{''.join(f'<td>{_cell(row.get(name))}</td>' for name in shown)}</tr>"
        for index, row in enumerate(dataset._head(_ROWS))
    )
    return (
        f"<div><p><b>{escape(title)}</b>: {len(dataset):,} rows × {len(names):,} columns</p>"
        f"<table><thead><tr><th></th>{header}</tr></thead><tbody>{rows}</tbody></table></div>"
    )


def _cell(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = _CHARACTERS
    short.maxlist = short.maxdict = 8
    text = value if isinstance(value, str) else short.repr(value)
    # A notebook would typeset what stands between two dollar signs.
    return escape(text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)).replace("$", "<span>$</span>")
