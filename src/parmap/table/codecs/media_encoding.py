"""What a function returns for an image or a sound, as the file that is stored."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from parmap.table.arrow import arrays
from parmap.table.codecs.audio import AudioDecoder, to_wav
from parmap.table.codecs.images import encode_image, image_from_array, is_picture
from parmap.table.codecs.plain import is_instance, plain_value
from parmap.table.features import Audio, Feature, Foreign, Image, feature_from_arrow

_Media = TypeVar("_Media", Audio, Image)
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
        if not declared:
            rate, channels = value._shape_as(value._feature)
            audio = _unless_it_converts(audio, sampling_rate=rate, num_channels=channels)
        return MediaFile(value._encode_for(audio), audio)
    if is_instance(value, "PIL.Image", "Image"):
        image = guide if isinstance(guide, Image) else _IMAGE
        image = image if declared else _unless_it_converts(image, mode=value.mode)
        return MediaFile(encode_image(value, image), image)
    if value is None or not isinstance(guide, Audio | Image | Foreign):
        return None
    if isinstance(value, str | os.PathLike):
        return MediaFile({"bytes": None, "path": _path(value)}, guide)
    if isinstance(value, bytes | bytearray | memoryview):
        return MediaFile({"bytes": bytes(value), "path": None}, guide)
    if isinstance(value, Mapping):
        if isinstance(guide, Audio) and value.get("array") is not None:
            return _from_samples(value, guide, declared)
        stored = _from_reference(value, declared)
        return None if stored is None else MediaFile(stored, guide)
    pixels = plain_value(value)
    wanted = declared or (isinstance(pixels, np.ndarray) and is_picture(pixels))
    if wanted and isinstance(guide, Image) and isinstance(pixels, list | np.ndarray):
        return as_media_file(image_from_array(pixels), guide, declared=declared)
    return None


def _unless_it_converts(feature: _Media, **actual: Any) -> _Media:
    """Drop the settings of an overwritten column under which a new value would be read as something else."""
    dropped: dict[str, Any] = {name: None for name, has in actual.items() if getattr(feature, name) not in (None, has)}
    return replace(feature, **dropped) if dropped else feature


def _from_samples(value: Mapping[str, Any], guide: Audio, declared: bool) -> MediaFile | None:
    # Unless the feature was asked for, a dict with other keys is the user's own record, and must lose none.
    if not declared and not {"array", "sampling_rate"} <= value.keys() <= {"array", "sampling_rate", "path", "bytes"}:
        return None
    samples, rate = np.asarray(plain_value(value["array"])), value.get("sampling_rate")
    stored = {"bytes": to_wav(samples, rate), "path": None}
    channels = len(samples) if samples.ndim == 2 else 1
    return MediaFile(
        stored, guide if declared else _unless_it_converts(guide, sampling_rate=rate, num_channels=channels)
    )


def _from_reference(value: Mapping[str, Any], declared: bool) -> dict[str, Any] | None:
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
