"""Image files as PIL images, and PIL images as image files."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from parmap.errors import DataFileError
from parmap.files.urls import public_name
from parmap.table.codecs import import_codec
from parmap.table.features import Image

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ORIENTATION = 0x0112


def decode_image(stored: dict[str, Any], data: bytes, feature: Image) -> Any:
    """Decode a file, upright and in the feature's mode."""
    pil = import_codec("PIL.Image")
    try:
        image = pil.open(io.BytesIO(data))
        image.load()
    except (OSError, SyntaxError, ValueError, pil.DecompressionBombError) as error:
        cause = "it is in no format that Pillow knows" if isinstance(error, pil.UnidentifiedImageError) else error
        name = public_name(stored["path"] or "") or f"A value of {len(data):,} bytes"
        raise DataFileError(
            f"{name} cannot be read as an image: {cause}. Image(decode=False) gives the file as it is."
        ) from None
    if stored["bytes"] is None:
        image.filename = stored["path"]
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = import_codec("PIL.ImageOps").exif_transpose(image)
    if feature.mode and feature.mode != image.mode:
        image = image.convert(feature.mode)
    image._parmap_source = stored, data
    return image


def encode_image(image: Any, feature: Image) -> dict[str, Any]:
    """Return the file that an image came from if it still looks the same, else a new file with its exact pixels."""
    source = getattr(image, "_parmap_source", None)
    try:
        if source is None and getattr(image, "filename", None):
            path = os.path.abspath(os.fsdecode(image.filename))
            source = {"bytes": None, "path": path}, Path(path).read_bytes()
        if source is not None:
            original = decode_image(source[0], source[1], feature)
            # An image whose file was closed before it was loaded has no pixels of its own to have changed.
            unread = getattr(image, "tile", None) and getattr(image, "fp", None) is None
            if unread or _looks(original) == _looks(image):
                return source[0]  # type: ignore[no-any-return]
    except (OSError, DataFileError):
        pass
    buffer = io.BytesIO()
    # A copy has no orientation tag for TIFF to carry over. Level 1 is several times faster than the default.
    if image.mode in _PNG_MODES:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.copy().save(buffer, "TIFF")
    return {"bytes": buffer.getvalue(), "path": None}


def is_picture(array: Any) -> bool:
    """Tell whether an array is the pixels of a grey, RGB or RGBA image of 8 bits."""
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    return bool(array.dtype == np.uint8 and shaped and array.size)


def image_from_array(pixels: Any) -> Any:
    """Make an image of (height, width) or (height, width, channels) numbers, in a mode that holds them."""
    array = np.asarray(pixels)
    if array.dtype.kind not in "biuf" or not (array.ndim == 2 or (array.ndim == 3 and 2 <= array.shape[2] <= 4)):
        raise ValueError(
            f"an image must be numbers of shape (height, width) or (height, width, 2 to 4), not {array.dtype} "
            f"{array.shape}"
        )
    if array.ndim == 3 or array.dtype.name not in ("bool", "uint8", "uint16", "int32", "float32"):
        dtype = "uint8" if array.ndim == 3 else "float32" if array.dtype.kind == "f" else "int32"
        with np.errstate(all="ignore"):
            narrow = array.astype(dtype)
        if dtype != "float32" and (narrow != array).any():
            raise ValueError(f"the pixels of an image of shape {array.shape} must be whole numbers that fit {dtype}")
        array = narrow
    return import_codec("PIL.Image").fromarray(array)


def _looks(image: Any) -> tuple[Any, ...]:
    return image.mode, image.size, image.tobytes(), image.getpalette(), image.info.get("transparency")
