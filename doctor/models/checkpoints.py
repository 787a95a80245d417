"""Tell the files that torch saves apart, without unpickling them. Weights alone get the lines that wrap them."""

import os
import zipfile

from doctor import files
from doctor.wording import typed
from matrix.errors import UsageError

_PICKLE_BYTES = 1 << 20
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_WEIGHTS_KEYS = ("model_state_dict", "state_dict", "model")


def _entries(path: str) -> dict[str, bytes]:
    """The start of each pickle in one of torch's archives, by its name below the archive's own folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".pkl") and name.count("/") == 1]
            return {name.partition("/")[2]: archive.open(name).read(_PICKLE_BYTES) for name in names}
    except (zipfile.BadZipFile, OSError, RuntimeError):
        return {}


def is_torchscript(path: str) -> bool:
    return "constants.pkl" in _entries(path)


def _loading_lines(path: str, start: bytes) -> tuple[str, list[str]] | None:
    """What the file is, and the lines of a function that make ``model`` of it."""
    build = "model = YourModel()  # the class that it was trained as"
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < os.path.getsize(path):
        load = ["from safetensors.torch import load_file", build, f"model.load_state_dict(load_file({path!r}))"]
        return "safetensors weights, without the network that they belong to", load
    pickle = (
        files.read_bytes(path, _PICKLE_BYTES) if start.startswith(_LEGACY_START) else _entries(path).get("data.pkl")
    )
    if pickle is None:
        return None
    if b"_forward_hooks" in pickle:
        load = [f'model = torch.load({path!r}, map_location="cpu", weights_only=False)  # it can run any code']
        return "a pickled module, which needs the code of its class", load
    # A pickled text follows its length.
    key = next((f"[{key!r}]" for key in _WEIGHTS_KEYS if len(key).to_bytes(4, "little") + key.encode() in pickle), "")
    load = [build, f'model.load_state_dict(torch.load({path!r}, map_location="cpu", weights_only=True){key})']
    return "a state dict, which is weights without the network that they belong to", load


def refuse_weights(path: str, start: bytes) -> None:
    if not (found := _loading_lines(path, start)):
        return
    what, lines = found
    if os.path.isfile(os.path.join(folder := os.path.dirname(path) or ".", "config.json")):
        raise UsageError(
            f"{path} holds only weights, and a config.json lies beside it. Name the folder: {typed(folder)}"
        )
    example = "return model.eval(), torch.randn(1, 3, 224, 224)  # an example of its inputs"
    code = "".join(f"\n        {line}" for line in (*lines, example))
    raise UsageError(
        f"{path} holds {what}. Save these lines as wrap.py, and name the model as wrap.py:build.\n\n"
        f"    import torch\n\n    def build():{code}"
    )
