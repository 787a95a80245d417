"""pip's arguments for the builds of torch, ONNX Runtime and TensorRT that fit a driver, a GPU and each other."""

import re
from collections.abc import Collection
from typing import NamedTuple

#: The oldest driver for each major release of CUDA.
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
#: Blackwell needs CUDA 12.8, and that needs this driver.
BLACKWELL, FIRST_BLACKWELL_DRIVER = 10.0, 570
#: CUDA 13 has no kernels for older cards.
_TURING = 7.5
_FIRST_ONNX_RUNTIME_FOR_13 = "1.27"
#: The one that ONNX Runtime links. A plain ``pip install tensorrt`` takes a later one.
_TENSORRT = 10
_BUILT_AGAINST_TORCH = ("torchvision", "torchaudio")


class CudaSetup(NamedTuple):
    """As far as it is known."""

    driver: str = ""
    capability: float | None = None
    #: The CUDA release that the installed torch was built for.
    torch_cuda: str = ""

    @property
    def driver_major(self) -> int | None:
        major = self.driver.partition(".")[0]
        return int(major) if major.isdigit() else None

    @property
    def newest_cuda(self) -> int:
        """The major release that this driver and this card run. An unknown driver is taken to be a usual one."""
        driver = self.driver_major or OLDEST_DRIVER[12]
        newest = max((cuda for cuda, oldest in OLDEST_DRIVER.items() if driver >= oldest), default=min(OLDEST_DRIVER))
        return min(newest, 12) if self.capability and self.capability < _TURING else newest

    @property
    def cuda_beside_torch(self) -> int:
        """The wheels of cuDNN for CUDA 12 and 13 write the same files, so one would overwrite torch's."""
        return min(self.newest_cuda, 12) if self.torch_cuda.startswith("12") else self.newest_cuda

    def torch(self, installed: Collection[str] = ()) -> str:
        """The builds for 12.8 ended with torch 2.11, so only a card that needs them gets them."""
        is_blackwell = bool(self.capability and self.capability >= BLACKWELL)
        build = {11: "cu118", 12: "cu128" if is_blackwell else "cu126", 13: "cu130"}[self.newest_cuda]
        packages = " ".join(["torch", *(name for name in _BUILT_AGAINST_TORCH if name in installed)])
        return f"install --force-reinstall {packages} --index-url https://download.pytorch.org/whl/{build}"

    def onnxruntime(self) -> str:
        """With its CUDA libraries. PyPI has no such build for CUDA 11."""
        bound = "" if self.cuda_beside_torch >= 13 else f"<{_FIRST_ONNX_RUNTIME_FOR_13}"
        return f'install "onnxruntime-gpu[cuda,cudnn]{bound}"'

    def tensorrt(self, problem: str) -> str:
        """``problem`` may name the library that did not load."""
        named = re.search(r"nv(?:infer|onnxparser)\w*?(?:\.so\.|_)(\d+)", problem)
        return f'install "tensorrt-cu{max(self.cuda_beside_torch, 12)}=={named[1] if named else _TENSORRT}.*"'
