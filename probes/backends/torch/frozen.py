"""Which guards of a module matter, and whether its trace is right on their other side."""

from __future__ import annotations

import dis
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from probes.api.behaviour import TRACE_DB, Frozen
from probes.api.errors import stage
from probes.api.faults import Fault
from probes.api.models import ModelSpec, TensorSpec, axis_sizes
from probes.api.trials import Sample
from probes.backends.torch import guards, loaders
from probes.backends.torch.adapter import ModuleAdapter
from probes.backends.torch.guards import Guard, Site, Trace
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.seeding import seed
from probes.runtime import npz
from probes.runtime.fidelity import snr
from probes.runtime.growth import Growth

#: A call that takes this many times the example's torch functions is taken not to end.
_ENDLESS = 2000
_MOST_THRESHOLDS = 8
#: Of conditions that are joined by ``and``, or nested.
_MOST_CONDITIONS = 4
_FAILS = "fails"


def _is_deliberate(error: Exception) -> bool:
    """It came from a ``raise`` or an ``assert``, and not from an op that failed."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_raised = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and not isinstance(error, guards.Endless)


def _filled(number: float, value: Any) -> Any:
    """``value`` with every item set to that number."""
    filled = np.full_like(np.asarray(value), number)
    return filled if isinstance(value, np.ndarray) else filled.tolist()


def _shifted(value: Any) -> Any:
    array = np.asarray(value)
    other = ~array if array.dtype == bool else array + 1
    return np.asarray(other) if isinstance(value, np.ndarray) else other.tolist()


def thresholds(found: Sequence[Guard]) -> list[float]:
    """The largest and the smallest in magnitude, since those in between are reached anyway."""
    numbers = sorted({number for guard in found for number in guard.numbers if number}, key=abs)
    return numbers if len(numbers) <= _MOST_THRESHOLDS else [*numbers[:2], *numbers[2 - _MOST_THRESHOLDS :]]


def _substitutes(guard: Guard) -> Iterator[Callable[[Any], Any]]:
    if guard.is_branch:
        yield operator.not_
        return
    yield _shifted
    for number in (0, *(times * one for one in thresholds([guard]) for times in (1, 2))):
        yield partial(_filled, abs(number) if guard.reader == "__len__" else number)


class Tracer:
    """A module's trace on its typical call."""

    def __init__(self, adapter: ModuleAdapter, call: str) -> None:
        self._adapter, self._tensors = adapter, adapter.tensors(npz.load(call))
        self.usual = guards.trace(adapter.module, self._tensors)

    def on(self, tensors: Sequence[torch.Tensor], substitutes: Mapping[Site, Any] | None = None) -> Trace:
        return guards.trace(self._adapter.module, tensors, substitutes, _ENDLESS * (self.usual.calls + 10))

    def outputs(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with stage("run"):
            outputs = self.on(self._adapter.tensors(feeds)).outputs
        return {str(position): to_numpy(output) for position, output in enumerate(outputs)}

    def _matters(self, site: Site, guard: Guard, held: Mapping[Site, Any]) -> bool:
        """With another value there the trace is another program, which a check that only raises or logs is not.

        A condition that is reached only then, as after ``and``, gets another value too. ``held`` has those before it.
        """
        if guard.is_split:
            return True
        for substitute in _substitutes(guard):
            changed = {**held, site: substitute}
            try:
                other = self.on(self._tensors, changed)
            except Exception as error:
                if _is_deliberate(error):
                    continue
                return True
            if other.program() != self.usual.program():
                return True
            later = {key: one for key, one in other.guards.items() if key not in {*self.usual.guards, *changed}}
            if len(changed) < _MOST_CONDITIONS and any(self._matters(*pair, changed) for pair in later.items()):
                return True
        return False

    def suspects(self) -> dict[Site, Guard]:
        return {site: guard for site, guard in self.usual.guards.items() if self._matters(site, guard, {})}

    def error_on(self, tensors: Sequence[torch.Tensor], true: Sequence[torch.Tensor]) -> str:
        """What the usual trace does wrong on another call, or nothing."""
        seed(tensors=tensors)
        try:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                outputs = self.usual.module(*(tensor.clone() for tensor in tensors))
        except RuntimeError:
            return _FAILS
        if len(outputs) != len(true):
            return f"gives {len(outputs)} outputs where your model gives {len(true)}"
        for right, got in zip(map(to_numpy, true), map(to_numpy, outputs)):
            if right.shape != got.shape:
                return f"gives shape {got.shape} where your model gives {right.shape}"
            if (snr_db := snr(right, got)) < TRACE_DB:
                return f"has {snr_db:.0f} dB against your model" if snr_db > 0 else "gives other values than your model"
        return ""


class _Seen(NamedTuple):
    """What another call showed."""

    guards: dict[Site, Guard]
    #: Of each dynamic axis.
    sizes: dict[str, int]
    is_stress_case: bool


def _fault(site: Site, guard: Guard, evidence: str) -> Fault:
    code, value = linecache.getline(site.file, guard.where[0].line).strip().rstrip(":"), guard.values[0]
    if guard.is_branch:
        read = f"was {str(value).lower()} for the example, so a trace has only that side"
    elif guard.is_split:
        read = f"gave {value} pieces for the example, and a trace always makes as many"
    else:
        value = f"{value:g}" if isinstance(value, (int, float)) else "values"
        read = f"read {value} from the example, which a trace keeps"
    detail = f"{f'`{code}`' if code else 'It'} {read}.\n{evidence}"
    return Fault("frozen-branch" if guard.is_branch else "frozen-value", detail, where=guard.where)


def _approaching(site: Site, guard: Guard, usual: Mapping[str, int], seen: Sequence[_Seen]) -> set[str]:
    """The axes that bring a guard on sizes nearer to its other side as they grow."""
    axes: set[str] = set()
    for call in seen:
        other = call.guards.get(site, guard)
        is_nearer = guard.margin is not None and other.margin is not None and other.margin < guard.margin
        if is_nearer if guard.is_branch else not guard.reads_as(other):
            axes.update(name for name, size in call.sizes.items() if size > usual[name])
    return axes


def _is_turned(site: Site, guard: Guard, call: _Seen) -> bool:
    """A branch went the other way on that call."""
    return guard.is_branch and not guard.reads_as(call.guards.get(site, guard))


def examine(model: ModelSpec, inputs: Sequence[TensorSpec], samples: Sequence[Sample]) -> Frozen:
    """The first sample is the one that gets traced. The original need not take the others."""
    adapter, typical = loaders.load(model), npz.load(samples[0].inputs)
    tracer, usual = Tracer(adapter, samples[0].inputs), axis_sizes(inputs, typical)
    suspects, seen = tracer.suspects(), []
    on_values: dict[Site, Fault] = {}
    on_sizes: dict[Site, Fault] = {}
    crossed: set[Site] = set()
    silent: set[Site] = set()
    endless, broken = [], {}
    growth = Growth(tracer.outputs, typical, sum(output.numel() for output in tracer.usual.outputs))
    for sample in samples[1:] if suspects else ():
        feeds = npz.load(sample.inputs)
        if sample.stress and growth.rules_out(feeds):
            continue
        tensors = adapter.tensors(feeds)
        try:
            other = tracer.on(tensors)
        except guards.Endless:
            endless.append(sample)
            continue
        except Exception:
            continue
        seen.append(_Seen(other.guards, axis_sizes(inputs, feeds), bool(sample.stress)))
        changed = [site for site, guard in suspects.items() if not guard.reads_as(other.guards.get(site, guard))]
        if not changed or not all(bool(one.isfinite().all()) or not sample.stress for one in other.outputs):
            continue
        if not (error := tracer.error_on(tensors, other.outputs)):
            crossed.update(changed if other.program() != tracer.usual.program() else ())
            continue
        site, sizes = changed[0], seen[-1].sizes
        at = ", ".join("x".join(map(str, feeds[spec.name].shape)) for spec in inputs if spec.dynamic_axes)
        which = f"At {at}" if sizes != usual else sample.stress.capitalize() or f"On {sample.name or 'another call'}"
        found = on_values if suspects[site].on_values or sizes == usual else on_sizes
        if site not in found or (site not in silent and error != _FAILS):  # a wrong answer says more than an error
            found[site] = _fault(site, suspects[site], f"{which} the trace {error}.")
        broken[sample.expected] = site
        if error != _FAILS:
            silent.add(site)
    unproven, limits = [], {}
    for site, guard in suspects.items():
        if site in on_values or site in on_sizes or (site in crossed and (guard.is_branch or guard.is_split)):
            continue
        if guard.on_values:
            on_values[site] = _fault(site, guard, "With another value there the model computes something else.")
        elif axes := _approaching(site, guard, usual, seen):
            safe = [one for one in seen if not (one.is_stress_case and _is_turned(site, guard, one))]
            largest = {name: max(usual[name], *(call.sizes[name] for call in safe), 0) for name in sorted(axes)}
            tried = ", ".join(f"{name} {size}" for name, size in largest.items())
            unproven.append(_fault(site, guard, f"It is right up to {tried}.")._replace(kind="unproven-sizes"))
            limits.update(largest)
    shown_by = {call: {**on_sizes, **on_values}[site] for call, site in broken.items()}
    return Frozen(list(on_values.values()), list(on_sizes.values()), unproven, limits, endless, shown_by)
