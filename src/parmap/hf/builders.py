"""What parmap relies on in HF's dataset builders, beyond what HF documents."""

import tempfile
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def is_prepared(builder: Any) -> bool:
    """Tell whether HF's cache holds the dataset already."""
    return Path(builder.cache_dir, "dataset_info.json").is_file()


def infer_json_features(head: bytes) -> Any:
    """Return the features that HF gives to JSON Lines that start with these, or None if it would read all of them."""
    from datasets import StreamingDownloadManager
    from datasets.packaged_modules.json.json import Json

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "head.jsonl")).write_bytes(head)
        builder = Json(data_files=str(path), cache_dir=folder)
        # A stream would do this too, and import torch.
        builder._split_generators(StreamingDownloadManager())
        return builder.info.features


def spare_torchcodec(builder: Any) -> None:
    """Let a builder store sounds without torchcodec, which HF imports even for those that it leaves as they are."""
    if builder.name in ("audiofolder", "webdataset") and not find_spec("torchcodec"):
        builder._split_generators = partial(_split_generators, builder)
        if hasattr(builder.config, "decode_num_threads"):
            builder.config.decode_num_threads = 0


def _split_generators(builder: Any, manager: Any) -> Any:
    """This is where such a builder chooses its features."""
    import datasets

    splits = type(builder)._split_generators(builder, manager)
    waiting = [builder.info.features]
    while waiting:
        feature = waiting.pop()
        if isinstance(feature, datasets.Audio):
            feature.encode_example = _stored_sound
        waiting += feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
    return splits


def _stored_sound(value: str | bytes | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {"bytes": value.get("bytes"), "path": value.get("path")}
    return {"bytes": None, "path": value} if isinstance(value, str) else {"bytes": value, "path": None}
