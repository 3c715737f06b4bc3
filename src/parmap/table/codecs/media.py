"""Fetching and decoding the images and sounds among some values, and embedding them for saving."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from parmap import usage
from parmap.errors import DataFileError
from parmap.files.fetch import fetch_many
from parmap.files.threads import concurrently
from parmap.files.urls import is_url
from parmap.table.codecs.audio import AudioDecoder
from parmap.table.codecs.images import decode_image
from parmap.table.features import (
    Audio,
    Feature,
    Image,
    LargeList,
    List,
    contains,
    is_file,
)

_WORTH_THREADS = 200_000  # bytes of images


def has_media(feature: Feature) -> bool:
    """Tell whether a feature holds, at any depth, files that are decoded when read."""
    return contains(feature, _is_decoded)


def decode_media(values: list[Any], feature: Feature) -> list[Any]:
    """Return the values with each `{"bytes", "path"}` decoded. All files are fetched at once; the input is unchanged.

    A path may stand for its dict, and what is decoded already passes through.
    """
    if len(values) == 1 and isinstance(feature, Audio | Image) and feature.decode:
        # A row's own cell has nothing to gather, and gathering costs a twentieth as much as a small picture.
        stored = _as_stored(values[0])
        if stored is not None:
            data = _contents([stored])[0] if stored["bytes"] is None else stored["bytes"]
            return [_decode((stored, data, feature))]
    wanted: list[tuple[dict[str, Any], Audio | Image]] = []
    _replace_files(values, feature, lambda stored, media: wanted.append((stored, media)))
    contents = _contents([stored for stored, _ in wanted])
    jobs = [(stored, data, media) for (stored, media), data in zip(wanted, contents, strict=True)]
    # Pillow decodes without the GIL.
    heavy = sum(len(data) for _, data, media in jobs if isinstance(media, Image)) > _WORTH_THREADS
    decoded = iter(concurrently(_decode, jobs, when=heavy))
    return _replace_files(values, feature, lambda *_: next(decoded))


def with_local_bytes(files: list[dict[str, Any] | None]) -> list[dict[str, Any] | None]:
    """Put the bytes of each local file into its dict, and keep only the last part of its path. URLs stay."""
    local = [file for file in files if file and file["bytes"] is None and file["path"] and not is_url(file["path"])]
    for file, data in zip(local, _contents(local), strict=True):
        file.update(bytes=data, path=os.path.basename(file["path"]))
    return files


def _is_decoded(feature: Feature) -> bool:
    return is_file(feature) and getattr(feature, "decode", True)


def _replace_files(values: list[Any], feature: Feature, replace: Callable[[dict[str, Any], Any], Any]) -> list[Any]:
    if not has_media(feature):
        return values
    if isinstance(feature, List | LargeList):
        return [None if value is None else _replace_files(value, feature.feature, replace) for value in values]
    if isinstance(feature, dict):
        rows = [None if value is None else dict(value) for value in values]
        for name, inner in feature.items():
            if has_media(inner):
                holders = [row for row in rows if row is not None and name in row]
                for row, new in zip(holders, _replace_files([r[name] for r in holders], inner, replace), strict=True):
                    row[name] = new
        return rows
    if not isinstance(feature, Audio | Image):
        raise NotImplementedError(
            f"parmap cannot decode {feature!r}. Cast the column to the same feature with decode=False to read its "
            "bytes and paths, or use .to_hf()."
        )
    return [value if (stored := _as_stored(value)) is None else replace(stored, feature) for value in values]


def _as_stored(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and "array" not in value:
        return {"bytes": value.get("bytes"), "path": value.get("path")}
    if isinstance(value, str):
        return {"bytes": None, "path": value}
    return {"bytes": value, "path": None} if isinstance(value, bytes) else None


def _contents(files: list[dict[str, Any]]) -> list[bytes]:
    paths = list(dict.fromkeys(file["path"] for file in files if file["bytes"] is None))
    if None in paths:
        raise DataFileError("An image or a sound has neither bytes nor a path. A missing one should be None.")
    on_version = partial(usage.note, usage.MEDIA) if usage.is_recording() else None
    fetched = dict(zip(paths, fetch_many(paths, on_version), strict=True))
    return [fetched[file["path"]] if file["bytes"] is None else file["bytes"] for file in files]


def _decode(job: tuple[dict[str, Any], bytes, Audio | Image]) -> Any:
    stored, data, feature = job
    return AudioDecoder(stored, data, feature) if isinstance(feature, Audio) else decode_image(stored, data, feature)
