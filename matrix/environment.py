"""What a report says of the machine, the stack and each backend."""

from typing import Any, NamedTuple

from matrix.machine import Gpu, Machine
from matrix.stack import Stack
from probes.api.backend import Device
from probes.backends import BACKENDS

#: Beside the backends, these decide what runs.
_OTHER_PACKAGES = (
    "numpy",
    "onnx",
    "onnxscript",
    "protobuf",
    "torchvision",
    "openvino-dev",
    "transformers",
    "tokenizers",
    "diffusers",
)


class BackendInfo(NamedTuple):
    """``problem`` says why the backend cannot be used, if it cannot."""

    installed: bool
    version: str = ""
    problem: str = ""
    devices: tuple[Device, ...] = ()
    build: dict[str, str | None] | None = None
    #: Another backend that it needs, if the problem is that one's.
    lacks: str = ""

    def device(self, name: str) -> Device | None:
        return next((device for device in self.devices if device.name == name), None)

    def why_unavailable(self, name: str) -> str:
        """Empty if the device can be used."""
        device = self.device(name)
        if self.problem or device is None:
            return self.problem or f"no {name} device is listed"
        return device.problem


class Environment(NamedTuple):
    stack: Stack
    machine: Machine
    #: Only the backends that the run looked at.
    backends: dict[str, BackendInfo]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Environment":
        """Of another machine, whose interpreter a command can only call ``python``."""
        packages, backends = {**fields.get("packages", {}), "pip": ""}, {}
        for name, info in fields["backends"].items():
            devices = [Device(**{key: one[key] for key in Device._fields if key in one}) for one in info["devices"]]
            known = {key: info[key] for key in BackendInfo._fields if key in info}
            if name in BACKENDS:
                backends[name] = BackendInfo(**{**known, "devices": tuple(devices)})
        stack = Stack("python", fields["python"], "python", "", packages, [], [], fields["system"], fields["cpu"])
        return cls(stack, Machine([Gpu(gpu["name"], gpu["driver"]) for gpu in fields["gpus"]], []), backends)

    def to_json(self) -> dict[str, Any]:
        shown = [*(name for backend in BACKENDS.values() for name in backend.distributions), *_OTHER_PACKAGES]
        return {
            "python": self.stack.python,
            "executable": self.stack.executable,
            "system": self.stack.system,
            "cpu": self.stack.cpu,
            "gpus": [gpu._asdict() for gpu in self.machine.gpus],
            "packages": {name: self.stack.packages[name] for name in shown if name in self.stack.packages},
            "backends": {
                name: {
                    **info._asdict(),
                    "title": BACKENDS[name].title,
                    "devices": [device._asdict() for device in info.devices],
                }
                for name, info in self.backends.items()
            },
        }
