"""What a function returns for an image or a sound, as the file that is stored."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.table import arrays
from parmap.table.audio import AudioDecoder, to_wav
from parmap.table.features import Audio, Feature, Foreign, Image, feature_from_arrow
from parmap.table.images import encode_image, image_from_array, is_picture
from parmap.table.plain import is_instance, plain_value

_AUDIO, _IMAGE = Audio(), Image()


@dataclass(frozen=True)
class MediaFile:
    stored: dict[str, Any]
    feature: Audio | Image | Foreign


def is_media_type(type_: type) -> bool:
    """Tell whether values of a type are images or sounds wherever they stand."""
    pil = sys.modules.get("PIL.Image")
    return type_ is AudioDecoder or (pil is not None and issubclass(type_, pil.Image))


def as_media_file(value: Any, guide: Feature | None, *, declared: bool) -> MediaFile | None:
    """Encode a value if it is media. Paths, bytes, dicts and arrays are so only where `guide` is a media feature."""
    if isinstance(value, AudioDecoder):
        audio = guide if isinstance(guide, Audio) else _AUDIO
        return MediaFile(value._encode_for(audio), audio)
    if is_instance(value, "PIL.Image", "Image"):
        image = guide if isinstance(guide, Image) else _IMAGE
        return MediaFile(encode_image(value, image), image)
    if value is None or not isinstance(guide, Audio | Image | Foreign):
        return None
    stored = _stored(value, guide, declared)
    return None if stored is None else MediaFile(stored, guide)


def _stored(value: Any, guide: Audio | Image | Foreign, declared: bool) -> dict[str, Any] | None:
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": _path(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": bytes(value), "path": None}
    if isinstance(value, Mapping):
        return _from_mapping(value, guide, declared)
    pixels = plain_value(value)
    wanted = declared or (isinstance(pixels, np.ndarray) and is_picture(pixels))
    if wanted and isinstance(guide, Image) and isinstance(pixels, list | np.ndarray):
        return encode_image(image_from_array(pixels), guide)
    return None


def _from_mapping(value: Mapping[str, Any], guide: Feature, declared: bool) -> dict[str, Any] | None:
    # Unless the feature was asked for, a dict with other keys is the user's own record, and must lose none.
    if isinstance(guide, Audio) and value.get("array") is not None:
        if not declared and not {"array", "sampling_rate"} <= value.keys() <= {
            "array",
            "sampling_rate",
            "path",
            "bytes",
        }:
            return None
        return {"bytes": to_wav(plain_value(value["array"]), value.get("sampling_rate")), "path": None}
    data, path = value.get("bytes"), value.get("path")
    if (data is None and path is None) or not (declared or value.keys() <= {"bytes", "path"}):
        return None
    if not isinstance(data, bytes | bytearray | memoryview | None) or not isinstance(path, str | os.PathLike | None):
        return None
    return {"bytes": None if data is None else bytes(data), "path": None if path is None else _path(path)}


def _path(path: str | os.PathLike[str]) -> str:
    return path if isinstance(path, str) else os.path.abspath(path)


def file_array(files: Sequence[dict[str, Any] | None]) -> tuple[pa.Array, Feature]:
    """Store `{"bytes", "path"}` dicts. Returns the array and its plain feature, which is large past 2 GiB."""
    fields = {
        name: build(*arrays.split_nulls([None if file is None else file[name] for file in files]))
        for name, build in (("bytes", arrays.binary_array), ("path", arrays.text_array))
    }
    array = arrays.struct_array(fields, len(files), arrays.split_nulls(files)[1])
    return array, feature_from_arrow(array.type)
