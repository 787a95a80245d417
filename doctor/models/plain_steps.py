"""The preprocessing for a model that has none of its own: the usual steps, and what ``--preprocess`` changes."""

from collections.abc import Mapping
from typing import Any

from doctor.wording import listed
from matrix.errors import UsageError
from probes.api.models import TensorSpec
from probes.api.tasks import PICTURE, RECORDING, TEXT

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_USUAL_SIDE, _CROPPED_SHARE, _BILINEAR, _USUAL_RATE = 224, 0.875, 2, 16_000
_KEYS = {PICTURE: ("size", "resize", "scale", "mean", "std", "channels"), RECORDING: ("rate",)}


def _stated(text: str, kind: str) -> dict[str, str]:
    """``--preprocess "size=224 mean=0.5,0.5,0.5"``."""
    stated = dict(part.partition("=")[::2] for part in text.replace(";", " ").split())
    if unknown := [key for key in stated if key not in _KEYS.get(kind, ())]:
        takes = listed(_KEYS[kind]) if kind in _KEYS else "only the id or folder of a model with its tokenizer"
        raise UsageError(f"--preprocess has '{unknown[0]}'. For a {kind} it takes {takes}.")
    return stated


def _numbers(stated: Mapping[str, str], key: str, usual: list[float], lengths: tuple[int, ...] = (1,)) -> list[float]:
    try:
        parts = (
            [part.partition("/") for part in stated[key].lower().replace("x", ",").split(",")] if key in stated else []
        )
        numbers = [float(top) / float(bottom or 1) for top, _, bottom in parts] or usual
        if len(numbers) in lengths and all(abs(number) < 1e6 and (number > 0 or key == "mean") for number in numbers):
            return numbers
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(
        f"--preprocess: {key} takes {listed(map(str, lengths), 'or')} numbers above 0, not '{stated[key]}'."
    )


def _one_of(stated: Mapping[str, str], key: str, *choices: str) -> str:
    if (value := stated.get(key, choices[0]).lower()) not in choices:
        raise UsageError(f"--preprocess: {key} is {listed(choices, 'or')}, not '{value}'.")
    return value


def _plain_picture(spec: TensorSpec, stated: Mapping[str, str]) -> tuple[dict[str, Any], str]:
    """ImageNet's steps, but for what the input's shape and the user say. With them in words."""
    dims = spec.dims or ("", 3, "", "")
    channels_last = dims[1] not in (1, 3) and dims[3] in (1, 3)
    depth, sides = (dims[3], dims[1:3]) if channels_last else (dims[1], dims[2:])
    usual_size: list[float] = [side if isinstance(side, int) else _USUAL_SIDE for side in sides]
    size = [int(side) for side in (_numbers(stated, "size", usual_size, (1, 2)) * 2)[:2]]
    is_raw, is_grey = spec.dtype == "uint8", depth == 1
    # Whoever states a scale or a mean does not want the rest of ImageNet's normalization beside it.
    is_plain = is_raw or is_grey or bool({"scale", "mean", "std"} & set(stated))
    usual = {"mean": [0.0], "std": [1.0]} if is_plain else _IMAGENET
    mean, std = (_numbers(stated, key, usual[key], (1,) if is_grey else (1, 3)) for key in ("mean", "std"))
    (scale,) = _numbers(stated, "scale", [1.0 if is_raw else 1 / 255])
    ways = ("crop", "stretch") if size[0] == size[1] and not is_grey else ("stretch", "crop")
    crops, shortest = _one_of(stated, "resize", *ways) == "crop", int(max(size) / _CROPPED_SHARE)
    channels = "grey" if is_grey else _one_of(stated, "channels", "rgb", "bgr")
    resize = {"shortest": shortest, "crop": size, "rounds_crop": True} if crops else {"size": size}
    steps = {**resize, "resample": _BILINEAR, "scale": scale, "mean": mean, "std": std, "channels": channels}
    words = {
        "size": "x".join(map(str, size)),
        "resize": "crop" if crops else "stretch",
        "scale": "1/255" if scale == 1 / 255 else f"{scale:g}",
        **{key: ",".join(f"{number:g}" for number in numbers) for key, numbers in (("mean", mean), ("std", std))},
        **({} if is_grey else {"channels": channels}),
    }
    return {**steps, "channels_last": channels_last}, " ".join(f"{key}={value}" for key, value in words.items())


def plain_steps(name: str, kind: str, spec: TensorSpec, preprocess: str) -> tuple[dict[str, Any], str]:
    """For a model with no processor of its own: the settings, and a note that states them."""
    stated = _stated(preprocess, kind)
    if kind == TEXT:
        raise UsageError(
            f"texts need the model's own tokenizer, and {name} has no tokenizer_config.json or tokenizer.json "
            "beside it. Name its folder or hub id with --preprocess, or give the inputs as .npz files."
        )
    if kind == PICTURE:
        settings, words = _plain_picture(spec, stated)
    else:
        rate = int(_numbers(stated, "rate", [_USUAL_RATE])[0])
        settings, words = {"rate": rate, "standardize": False}, f"rate={rate}"
    why = "Preprocessed with" if stated else f"It has no processor, so its {kind}s were preprocessed with"
    return settings, f'{why} --preprocess "{words}".'
