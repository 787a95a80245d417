"""torch: devices that lack an op, a dtype or autocast, and tensors on different devices."""

from doctor.diagnosis.logs.kind import USUAL, Named, Rules
from doctor.diagnosis.logs.sightings import Problem, Sighting


def _on_mps(sighting: Sighting) -> list[Named]:
    return [Named("torch", "mps", USUAL, sighting.values["op"])] if "op" in sighting.values else []


def _on_backend(sighting: Sighting) -> list[Named]:
    device = sighting.values["backend"].lower()
    return [Named("torch", device, USUAL, sighting.values["op"])] if device in ("cpu", "cuda", "mps", "xpu") else []


def _refused_on_mps(problem: Problem) -> dict[str, str]:
    """torch falls back only for an operator with no kernel at all, which it names with its namespace."""
    if any("::" in op or op.islower() for op in problem.all("op")):
        return {}
    fix = "Upgrade torch, or move that layer to the CPU. PYTORCH_ENABLE_MPS_FALLBACK does not cover this refusal."
    return {"fix": fix, "command": ""}


def _devices(problem: Problem) -> dict[str, str]:
    """Some messages give tensor types, such as ``torch.cuda.FloatTensor``."""
    names = [problem.one(name) for name in ("one", "other")]
    if not any(name.endswith(("Tensor", "Type")) for name in names):
        return {}
    one, other = (next((kind for kind in ("cuda", "mps", "xpu") if kind in name.lower()), "cpu") for name in names)
    return {"cause": f"The input is on {one} and the weights are on {other}, and torch does not move them by itself."}


RULES = {
    "mps-missing-op": Rules(cells=_on_mps, refine=_refused_on_mps),
    "quantized-backend": Rules(when=lambda values: "quantized" in f"{values['op']}{values['backend']}".lower()),
    "backend-lacks-op": Rules(cells=_on_backend),
    "mixed-devices": Rules(refine=_devices),
}
