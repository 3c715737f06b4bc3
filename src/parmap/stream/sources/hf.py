"""Rows from one of HF's streams."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from parmap.files import DataFile
from parmap.files.local import check_unchanged
from parmap.stream.core.reader import BlockReader
from parmap.stream.core.signature import digest
from parmap.stream.sources.generator import in_chunks
from parmap.stream.sources.identity import commit_of, identify
from parmap.table.codecs.media import has_media
from parmap.table.convert.decode import holds_json
from parmap.table.features import Features, as_features

# With anything else on top of these, HF's shards put together may not be the stream's rows.
_PLAIN_SOURCES = ("ExamplesIterable", "ArrowExamplesIterable")
# A folder of images may be one shard, which is too many files to look at after each chunk.
_MOST_WATCHED = 64


class HfReader(BlockReader):
    """It gives media as they are stored, for a cast to mark as encoded. `files` are those that HF reads, if known."""

    _files: Sequence[DataFile] = ()

    def __init__(self, stream: Any, files: Sequence[DataFile] = ()) -> None:
        if files:
            self._files, self.commit = files, commit_of(files)
        self._features = None if stream.features is None else as_features(stream.features)
        self.media = Features({name: kind for name, kind in (self._features or {}).items() if has_media(kind)})
        self._stream = stream.with_format(None).decode(False) if self.media else stream.with_format(None)
        if self.media and holds_json(self._features or {}):
            # HF's decode(False) also turns Json into text.
            features = stream.features.copy()
            features.update({name: self._stream.features[name] for name in self.media})
            self._stream = self._stream.cast(features)
        self._epoch: int = stream.epoch
        is_plain = type(stream._ex_iterable).__name__ in _PLAIN_SOURCES and not stream._distributed
        self._num_shards: int | None = stream.num_shards if is_plain and not self._epoch else None

    @property
    def num_blocks(self) -> int:
        return self._num_shards or 1

    def describe(self) -> str:
        return f"hf_stream({self.num_blocks} shards)"

    def identity(self) -> dict[str, str]:
        info = self._stream.info
        names = [info.dataset_name, info.config_name, str(self._stream.split)]
        return {
            "the Hugging Face stream's name, configuration or split": digest(names),
            "the Hugging Face stream's columns": digest(list(self._features or ())),
            # Last, because the states of release 0.1 lack it.
            **(identify(self._files) if self._files else {}),
        }

    def features(self, peek: bool) -> Features | None:
        return self._features

    def roots(self) -> dict[str, object]:
        return {"stream": self._stream}

    def read(self, block: int, start: int, epoch: int, want: Callable[[], int]) -> Generator[Any, None, None]:
        if self._num_shards:
            stream = self._stream.shard(self._num_shards, block)
        else:
            stream = self._stream.with_format(None)
            stream.set_epoch(epoch or self._epoch)
        own = self._files[block : block + 1] if len(self._files) == self._num_shards else self._files
        watched = [file for file in own[:_MOST_WATCHED] if file.is_local]
        _check(watched)
        with closing(in_chunks(stream, start, want, f"shard {block} of the Hugging Face stream")) as chunks:
            for chunk in chunks:
                _check(watched)
                yield chunk


def _check(files: Sequence[DataFile]) -> None:
    for file in files:
        check_unchanged(file, file.url)
