"""Telling a file of another format by its first bytes, so that the error can say what it is."""

import re

from parmap.errors import DataFileError
from parmap.files import DataFile

_OTHERS = {
    rb"PAR1[\x00-\x1f]": 'a Parquet file. Call load_dataset("parquet", ...)',
    rb"ARROW1\0\0|\xff{4}...\0": 'an Arrow file. Call load_dataset("arrow", ...)',
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Give an archive the suffix .zip; save a workbook as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"%PDF-\d": "a PDF document",
    rb".{257}ustar(?:\0|  \0)": "a tar archive. Unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer and not the data. Run `git lfs pull`",
}
_WEB_PAGE = re.compile(rb"\s*<(?:!doctype html|html[ >])", re.IGNORECASE)


def refuse_other_formats(file: DataFile, head: bytes, *, may_be_html: bool = False) -> None:
    for signature, what in _OTHERS.items():
        if re.match(signature, head, re.DOTALL):
            raise DataFileError(f"{file.name} is {what}.")
    if not may_be_html and _WEB_PAGE.match(head):
        raise DataFileError(f"{file.name} is a web page and not the data. Use the link to the raw file.")
