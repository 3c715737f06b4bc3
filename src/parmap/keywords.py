"""The rule for keywords that Hugging Face `datasets` has and parmap lacks."""

from collections.abc import Mapping


def accept_defaults(where: str, given: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    """Let each keyword of `given` pass at its default, and name the first that has another value or is unknown."""
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{where}() got an unexpected keyword argument {name!r}")
        default = defaults[name]
        if value is not default and not (type(value) is type(default) and value == default):
            raise NotImplementedError(
                f"{where}() does not support {name}={value!r}. parmap accepts this keyword only at its default, "
                f"{default!r}. To use it, call Hugging Face datasets; .to_hf() converts a dataset."
            )
