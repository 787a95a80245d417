"""Why a lower precision gains nothing, from the runtime's profiles of it and of the float32 model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from doctor.wording import count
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
#: The share of the products' time that a lower precision should save at least.
_USUAL_GAIN = 0.25
#: As shares of the time: a loss that outweighs there being few products, and one that is worth naming at all.
_NOTICEABLE, _LEAST_LOSS = 0.25, 0.03
_ROLES = ("product", "conversion", "other")
#: A profile gives these the time of all the ops in their bodies.
_CONTROL_FLOW = ("If", "Loop", "Scan", "TensorIterator")
#: Weights of 8 bits take a quarter of the room. A file with more than this share has hardly any.
_MOSTLY_FLOAT = 0.8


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
    target: Target, lower: Sequence[KernelTime], full: Sequence[KernelTime], cpu_features: str, size_share: float = 0.0
) -> Slowdown | None:
    """None if the profiles show nothing. ``cpu_features`` is empty where the system does not list them.

    ``size_share`` is its files' size over that of the float32 model's.
    """
    lower, full = ([one for one in kernels if one.op not in _CONTROL_FLOW] for kernels in (lower, full))
    if not (_time(lower) and _time(full)):
        return None
    products, conversions, others = ([one for one in lower if one.role == role] for role in _ROLES)
    total, full_products = _time(lower), _time(full, "product")
    # The milliseconds that each part takes beyond what it should.
    lost = {role: _time(lower, role) - _time(full, role) for role in _ROLES}
    share, worst = full_products / _time(full), max(lost.values())
    if share < _FEW_PRODUCTS and worst < _NOTICEABLE * total and others:
        return Slowdown(
            "elsewhere", f"only {share:.0%} of the time is in products, and most of the rest in {_slowest(others)}"
        )
    wide = [one for one in products if one.dtype != target.dtype and target.quantization is not Quantization.WEIGHTS]
    lost["product"] += _USUAL_GAIN * full_products
    role = max(lost, key=lost.__getitem__)
    if lost[role] < _LEAST_LOSS * total:
        return None
    if role == "conversion":
        detail = f"{count(len(conversions), 'conversion')} between layers, most of all {_slowest(conversions)}"
        return Slowdown("conversions", f"{_time(conversions) / total:.0%} of the time goes to {detail}")
    if role == "other":
        return Slowdown("elsewhere", f"the other ops got slower, and most of their time is in {_slowest(others)}")
    if 2 * _time(wide) > _time(products):
        detail = f"{len(wide)} of its {len(products)} products run in {_slowest(wide, 'dtype')}"
        return Slowdown("fallback", f"{detail}, and take {_time(wide) / total:.0%} of the time")
    if target.quantization is Quantization.WEIGHTS and size_share > _MOSTLY_FLOAT:
        return Slowdown("fallback", f"most of its weights were left in float: it has {size_share:.0%} of the size")
    return _of_kernels(target, products, _time(products) / full_products, cpu_features) if full_products else None
