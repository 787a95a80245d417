"""Pictures, resized, cropped and normalized as the model's own processor does it."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probes.prediction.encoder import Context, Encoder, UnreadableItem, needed


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Floats run from 0 to 1, or to 255 if they go higher. Pillow would cut 16-bit values off at 255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "iu":
        top = 65535 if values.dtype.itemsize == 2 or values.max() > 255 else 255
    else:  # a filter may overshoot a little
        top = next((top for top in (1, 255) if values.max() <= 2 * top), 65535)
    return np.clip(np.rint(values * (255 / top)), 0, 255).astype(np.uint8)


def open_picture(item: Any) -> Any:
    """A file, its bytes, a Pillow image, or an array of height by width, with or without channels after them."""
    pillow = needed("PIL.Image", "pillow")
    if isinstance(item, (str, os.PathLike, bytes)):
        name = "the picture" if isinstance(item, bytes) else os.fspath(item)
        with io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb") as file:
            try:
                item = pillow.open(file)
                item.load()
            except pillow.UnidentifiedImageError:
                raise UnreadableItem(f"{name} is not a picture") from None
            except OSError as error:
                raise UnreadableItem(f"{name} is damaged: {error}") from None
    if isinstance(item, np.ndarray) and (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (1, 3, 4))):
        return pillow.fromarray(_in_8_bits(item[..., 0] if item.shape[2:] == (1,) else item))
    if not isinstance(item, pillow.Image):
        got = f"an array of {list(item.shape)}" if isinstance(item, np.ndarray) else f"a {type(item).__name__}"
        raise UnreadableItem(f"the model takes pictures (files, Pillow images or height x width x 3), and got {got}")
    upright = needed("PIL.ImageOps", "pillow").exif_transpose(item)
    return pillow.fromarray(_in_8_bits(np.asarray(upright))) if upright.mode[0] in "IF" else upright


def _resized_to(width: int, height: int, steps: Mapping[str, Any]) -> tuple[int, int]:
    if "size" in steps:
        return steps["size"][1], steps["size"][0]
    short, long = sorted((width, height))
    wanted = min(steps.get("shortest", short), steps.get("longest", np.inf) * short / long)
    if round(wanted) == short:
        return width, height
    sides = max(round(wanted), 1), int(wanted * long / short)
    return sides if width < height else sides[::-1]


def processed(picture: Any, steps: Mapping[str, Any]) -> tuple[np.ndarray, Context]:
    """Its values, channels first, and the part of the picture that they show: left, top, width and height."""
    width, height = _resized_to(picture.width, picture.height, steps)
    crop_height, crop_width = steps.get("crop", (height, width))
    halve = round if steps.get("rounds_crop") else np.floor
    left, top = int(halve((width - crop_width) / 2)), int(halve((height - crop_height) / 2))
    resized = picture.convert("L" if steps["channels"] == "grey" else "RGB").resize((width, height), steps["resample"])
    values: np.ndarray = np.atleast_3d(
        np.asarray(resized.crop((left, top, left + crop_width, top + crop_height)), np.float32)
    )
    values = values[..., ::-1] if steps["channels"] == "bgr" else values
    values = (values * np.float32(steps["scale"]) - np.float32(steps["mean"])) / np.float32(steps["std"])
    across, down = picture.width / width, picture.height / height
    shown = [left * across, top * down, crop_width * across, crop_height * down]
    return values.transpose(2, 0, 1), {"shown": shown, "input_size": [crop_width, crop_height]}


class PictureEncoder(Encoder):
    def _one(self, picture: Any) -> tuple[np.ndarray, Context]:
        if "processor" not in self.settings:
            return processed(picture, self.settings)
        values = np.asarray(self.saved_processor()(images=picture.convert("RGB"))["pixel_values"][0])
        return values, {"shown": [0, 0, *picture.size], "input_size": list(values.shape[:-3:-1])}

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        pictures, contexts = zip(*(self._one(open_picture(item)) for item in items))
        values = np.stack(pictures)
        mask = np.ones((len(values), *values.shape[-2:]), np.int64)
        values = np.moveaxis(values, 1, -1) if self.settings.get("channels_last") else values
        return {"pixel_mask": mask, self.settings["input"]: values}, list(contexts)
