"""Recordings, in one channel and at the model's own rate."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probes.prediction.encoder import Context, Encoder, UnreadableItem, needed

_MOST_CHANNELS = 8


def _samples_and_rate(item: Any, rate: int) -> tuple[Any, int]:
    if isinstance(item, Mapping) and "sampling_rate" in item:
        return item.get("array", item.get("raw")), item["sampling_rate"]
    if isinstance(item, tuple) and len(item) == 2 and np.ndim(item[1]) == 0:
        return item[0], item[1]
    if not isinstance(item, (str, os.PathLike, bytes)):
        return item, rate
    soundfile = needed("soundfile", "soundfile")
    with io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb") as file:
        try:
            return soundfile.read(file, dtype="float32")
        except soundfile.SoundFileError:
            name = "the recording" if isinstance(item, bytes) else os.fspath(item)
            raise UnreadableItem(f"{name} is not a WAV, FLAC, MP3 or Ogg recording") from None


def open_recording(item: Any, rate: int) -> np.ndarray:
    """A file, its bytes, ``(samples, rate)``, ``{"array", "sampling_rate"}``, or samples that have that rate."""
    given, own_rate = _samples_and_rate(item, rate)
    samples = np.asarray(given)
    has_channels = samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS
    if samples.dtype.kind not in "fi" or not samples.size or not (samples.ndim == 1 or has_channels):
        raise UnreadableItem(f"{item} holds no sound" if isinstance(item, str) else "the model takes recordings")
    if samples.dtype == np.int64:
        raise UnreadableItem("a recording's samples are floats, or integers of 16 or 32 bits, which say what is loud")
    samples = samples.astype(np.float32) / (np.iinfo(samples.dtype).max + 1 if samples.dtype.kind == "i" else 1)
    samples = samples.mean(axis=int(np.argmin(samples.shape))) if has_channels else samples
    return samples if own_rate == rate else needed("soxr", "soxr").resample(samples, own_rate, rate)


def standardized(samples: np.ndarray) -> np.ndarray:
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)


class SoundEncoder(Encoder):
    def _one(self, samples: np.ndarray) -> dict[str, Any]:
        if "processor" in self.settings:
            found = self.saved_processor()(samples, sampling_rate=self.settings["rate"], return_attention_mask=True)
            return {name: np.asarray(values[0]) for name, values in found.items()}
        values = standardized(samples) if self.settings["standardize"] else samples
        room = (0, max((self.fixed_size(1) or 0) - len(values), 0))
        return {"attention_mask": np.pad(np.ones(len(values)), room), self.settings["input"]: np.pad(values, room)}

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        recordings = [open_recording(item, self.settings["rate"]) for item in items]
        most = self.settings.get("most_samples")
        rows = [self._one(samples[:most]) for samples in recordings]
        contexts = [{"is_cut": len(samples[:most]) < len(samples)} for samples in recordings]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}, contexts
