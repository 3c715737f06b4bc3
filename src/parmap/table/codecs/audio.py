"""Sound files as samples, and samples as sound files."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parmap.errors import DataFileError
from parmap.files.urls import public_name
from parmap.table.codecs import import_codec
from parmap.table.features import Audio


@dataclass(frozen=True)
class AudioSamples:
    """Samples from `get_all_samples`. `data` is a float32 torch tensor of shape (channels, frames)."""

    data: Any
    pts_seconds: float
    duration_seconds: float
    sample_rate: int

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.pts_seconds, self.duration_seconds, self.sample_rate))


@dataclass(frozen=True)
class AudioMetadata:
    """What the file itself holds, before any resampling."""

    sample_rate: int
    num_channels: int
    duration_seconds: float
    path: str | None

    @property
    def duration_seconds_from_header(self) -> float:
        """The name that torchcodec gives to `duration_seconds`."""
        return self.duration_seconds


class AudioDecoder:
    """One value of an `Audio` column. Its samples are decoded when they are first asked for.

    >>> audio = ds[0]["audio"]  # doctest: +SKIP
    >>> audio["array"], audio["sampling_rate"]  # doctest: +SKIP
    """

    def __init__(self, stored: dict[str, Any], data: bytes, feature: Audio) -> None:
        if feature.stream_index not in (None, 0):
            raise NotImplementedError(
                f"Audio(stream_index={feature.stream_index}) is not supported: parmap reads files that have one "
                "stream. Use .to_hf() for others."
            )
        self._stored, self._data, self._feature = stored, data, feature
        self._samples: NDArray[np.float32] | None = None
        with self._open() as file:
            self.metadata = AudioMetadata(file.samplerate, file.channels, file.frames / file.samplerate, stored["path"])

    def __getitem__(self, key: str) -> Any:
        """`"array"` is mono float32, a new array each time. `"sampling_rate"` and `"path"` decode nothing."""
        if key == "array":
            samples = self._decoded()
            return samples[0].copy() if len(samples) == 1 else samples.mean(axis=0)
        if key == "sampling_rate":
            return self._feature.sampling_rate or self.metadata.sample_rate
        if key == "path":
            return self._stored["path"]
        raise KeyError(f"{key!r}: audio has 'array', 'sampling_rate' and 'path'")

    def __contains__(self, key: object) -> bool:
        return key in ("array", "sampling_rate", "path")

    def get_all_samples(self) -> AudioSamples:
        """Return all channels as a torch tensor: `audio.get_all_samples().data.shape == (channels, frames)`."""
        return self.get_samples_played_in_range()

    def get_samples_played_in_range(
        self, start_seconds: float = 0.0, stop_seconds: float | None = None
    ) -> AudioSamples:
        """Return a stretch of the sound: `audio.get_samples_played_in_range(0.5, 1.5).duration_seconds == 1.0`."""
        if start_seconds < 0 or (stop_seconds is not None and stop_seconds < start_seconds):
            raise ValueError(f"From {start_seconds} s to {stop_seconds} s is not a stretch of the sound.")
        try:
            import torch
        except ImportError as error:
            raise ImportError('Samples come as a tensor: pip install torch, or use audio["array"].') from error
        rate = self["sampling_rate"]
        start = round(start_seconds * rate)
        part = self._decoded()[:, start : None if stop_seconds is None else round(stop_seconds * rate)]
        return AudioSamples(torch.from_numpy(part.copy()), start / rate, part.shape[1] / rate, rate)

    def __repr__(self) -> str:
        name = public_name(self._stored["path"] or "") or f"{len(self._data):,} bytes"
        return f"<AudioDecoder {name}: {self.metadata.duration_seconds:.2f} s at {self['sampling_rate']} Hz>"

    def __reduce__(self) -> tuple[Any, ...]:
        return AudioDecoder, (self._stored, self._data, self._feature)

    def _encode_for(self, feature: Audio) -> dict[str, Any]:
        """Return the original file where it will do for this sound in a column of `feature`, else a new one."""
        if self._shape_as(self._feature) in (self._shape_as(feature), self._shape_as(Audio())):
            return self._stored
        return {"bytes": to_wav(self._decoded(), self["sampling_rate"]), "path": None}

    def _shape_as(self, feature: Audio) -> tuple[int, int]:
        return feature.sampling_rate or self.metadata.sample_rate, feature.num_channels or self.metadata.num_channels

    def _open(self) -> Any:
        soundfile = import_codec("soundfile")
        try:
            return soundfile.SoundFile(io.BytesIO(self._data))
        except soundfile.LibsndfileError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Any) -> DataFileError:
        name = public_name(self._stored["path"] or "") or f"A value of {len(self._data):,} bytes"
        return DataFileError(
            f"{name} cannot be read as audio: {error.error_string.rstrip('.')}. WAV, FLAC, MP3, Ogg and Opus can be "
            "read. Audio(decode=False) gives the file as it is."
        )

    def _decoded(self) -> NDArray[np.float32]:
        if self._samples is None:
            with self._open() as file:
                try:
                    frames = file.read(dtype="float32", always_2d=True)
                except RuntimeError as error:
                    raise self._unreadable(error) from None
            have, want = frames.shape[1], self._feature.num_channels
            if want not in (None, have):
                if 1 not in (want, have):
                    raise DataFileError(f"{self!r} has {have} channels. They can be mixed to 1, but not to {want}.")
                frames = frames.mean(axis=1, keepdims=True).repeat(want, axis=1)
            if self["sampling_rate"] != self.metadata.sample_rate:
                frames = import_codec("soxr").resample(frames, self.metadata.sample_rate, self["sampling_rate"])
            self._samples = np.ascontiguousarray(frames.T)
        return self._samples


def to_wav(samples: Any, sampling_rate: Any) -> bytes:
    """Write (frames) or (channels, frames) as a WAV file of float32, which keeps float32 samples exactly."""
    data = np.asarray(samples)
    if data.ndim not in (1, 2) or data.dtype.kind not in "iuf":
        raise ValueError(
            f"audio must be numbers of shape (frames) or (channels, frames), not {data.dtype} {data.shape}"
        )
    if data.ndim == 2 and not 0 < len(data) <= 64:
        raise ValueError(
            f"audio of shape {data.shape} would have {len(data)} channels; the shape is (channels, frames)"
        )
    if sampling_rate is None or sampling_rate <= 0 or sampling_rate != int(sampling_rate):
        raise ValueError(f"audio given as an array needs a positive whole 'sampling_rate', and has {sampling_rate!r}")
    # Written here because libsndfile stamps float files with the time, so equal sound would give unequal bytes.
    channels, rate = 1 if data.ndim == 1 else len(data), int(sampling_rate)
    body = data.T.astype("<f4").tobytes()
    layout = struct.pack("<IHHIIHH", 16, 3, channels, rate, rate * channels * 4, channels * 4, 32)
    sizes = struct.pack("<I", 36 + len(body)), struct.pack("<I", len(body))
    return b"".join((b"RIFF", sizes[0], b"WAVEfmt ", layout, b"data", sizes[1], body))
