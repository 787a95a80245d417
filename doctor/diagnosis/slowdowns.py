"""Why a lower precision gains nothing, from the runtime's profiles of it and of the float32 model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from probes.api.models import Quantization, Target
from probes.api.trials import KernelTime

#: By dtype: what its instructions are called, and the flags of a CPU that has some.
_INSTRUCTIONS = {
    "int8": ("VNNI, AMX or Arm's dot product", {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"}),
    "bfloat16": ("AVX512-BF16, AMX or Arm's BF16", {"avx512_bf16", "amx_bf16", "bf16"}),
    "float16": ("AVX512-FP16, AMX or Arm's FP16", {"avx512_fp16", "amx_fp16", "asimdhp"}),
}
#: With a smaller share of the time in products, even twice their speed is hardly seen.
_FEW_PRODUCTS = 1 / 3
#: Products that take less than this share of float32's time did gain.
_GAINED = 0.8


class Slowdown(NamedTuple):
    cause: Literal["no-instructions", "slow-kernels", "fallback", "conversions", "weights-only", "elsewhere"]
    detail: str


def _time(kernels: Sequence[KernelTime], role: str = "") -> float:
    return sum(kernel.milliseconds for kernel in kernels if role in ("", kernel.role))


def _slowest(kernels: Sequence[KernelTime], field: str = "op") -> str:
    times: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        times[getattr(kernel, field)] += kernel.milliseconds
    return max(times, key=times.__getitem__)


def _of_kernels(target: Target, products: Sequence[KernelTime], ratio: float, cpu_features: str) -> Slowdown:
    detail = f"its products ({_slowest(products, 'implementation')}) take {ratio:.1f}x their time in float32"
    names, flags = _INSTRUCTIONS[target.dtype]
    if target.quantization is Quantization.WEIGHTS:
        return Slowdown("weights-only", f"{detail}: smaller weights gain only where reading them takes the time")
    if target.device == "cpu" and cpu_features and flags.isdisjoint(cpu_features.split()):
        return Slowdown("no-instructions", f"{detail}: this CPU has no {names}")
    return Slowdown("slow-kernels", detail)


def explain(
    target: Target, lower: Sequence[KernelTime], full: Sequence[KernelTime], cpu_features: str
) -> Slowdown | None:
    """None if the profiles show nothing. ``cpu_features`` is empty where the system does not list them."""
    if not (_time(lower) and _time(full)):
        return None
    products, others = ([one for one in lower if one.role == role] for role in ("product", "other"))
    converting = (_time(lower, "conversion") - _time(full, "conversion")) / _time(lower)
    conversions = [one for one in lower if one.role == "conversion"]
    if (share := _time(full, "product") / _time(full)) < _FEW_PRODUCTS and converting < _FEW_PRODUCTS and others:
        detail = f"only {share:.0%} of the time is in products, and most of the rest in {_slowest(others)}"
        return Slowdown("elsewhere", detail)
    wide = [one for one in products if one.dtype != target.dtype and target.quantization is not Quantization.WEIGHTS]
    if 2 * _time(wide) > _time(products):
        detail = f"{len(wide)} of its {len(products)} products run in {_slowest(wide, 'dtype')}"
        return Slowdown("fallback", f"{detail}, and take {_time(wide) / _time(lower):.0%} of the time")
    ratio = _time(products) / max(_time(full, "product"), 1e-9)
    lost_in_products = (ratio - _GAINED) * _time(full, "product") / _time(lower)
    lost_elsewhere = (_time(others) - _time(full, "other")) / _time(lower)
    if conversions and converting > max(lost_in_products, lost_elsewhere, 0):
        detail = f"{len(conversions)} conversions between layers, most of all {_slowest(conversions)}"
        return Slowdown("conversions", f"{detail}, take {_time(conversions) / _time(lower):.0%} of the time")
    if products and lost_in_products > 0 and lost_in_products >= lost_elsewhere:
        return _of_kernels(target, products, ratio, cpu_features)
    if not others:
        return None
    detail = f"{_time(others) / _time(lower):.0%} of its time is not in products, most of all in {_slowest(others)}"
    return Slowdown("elsewhere", detail)
