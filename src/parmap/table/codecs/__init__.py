"""The optional packages that decode and encode media."""

from importlib import import_module
from typing import Any

_NEEDS = {
    "PIL": ("Image columns need", "pillow"),
    "soundfile": ("Audio columns need", "soundfile"),
    "soxr": ("Resampling audio needs", "soxr"),
}


def import_codec(module: str) -> Any:
    """Import a module of one of these packages, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        use, package = _NEEDS[module.partition(".")[0]]
        raise ImportError(f"{use} a package that could not be imported: pip install {package}") from error
