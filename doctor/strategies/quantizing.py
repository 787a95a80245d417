"""Find the fastest version of one quantizer that passes: first by settings that cost no speed, then by layers."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.strategies.mixing import Mix, Mixer
from doctor.wording import gist
from matrix.selection import HEAVY_OPS
from probes.api.errors import BackendError
from probes.api.models import Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer
from probes.backends import BACKENDS
from probes.scenarios import SCENARIOS

if TYPE_CHECKING:
    from doctor.strategies.precision import PrecisionSearch

_SATURATION = "int8_saturation"
_MOST_MIXES = 4
#: In dB: how far above the gate a mix aims at least, and the surplus over that which is worth a try with less.
_MARGIN_DB, _SURPLUS_DB = 0.5, 1.5
#: In dB: what to add after a miss that no dB measure, such as a metric's, and the most to add at once.
_STEP_DB, _LARGEST_STEP_DB = 3.0, 20.0
#: A mix is built only if it should be this much better than the best so far.
_WORTH_A_MIX = 1.08
#: A coarser version is tried only with so many dB to spare.
_COARSER_DB = 6.0
#: What is not quantized stays in 16 bits while that costs less than this.
_NARROW_REST_DB = 1.0
#: For speed, the most dB that a generative model's int4 may lack for its options to be tried, and for a mix.
_OPTIONS_REACH_DB, _MIX_REACH_DB = 7.0, 3.0


def _quantizer_of(evaluation: Evaluation) -> Quantizer:
    quantizer = evaluation.candidate.recipes[-1]
    assert isinstance(quantizer, Quantizer)
    return quantizer


class QuantizerSearch:
    """``base`` is the float model on the same runtime."""

    def __init__(self, search: PrecisionSearch, target: Target, base: Evaluation) -> None:
        self._search, self._evaluator, self._target, self._base = search, search.evaluator, target, base
        self.tried: list[Evaluation] = []

    @cached_property
    def _float_dtypes(self) -> list[str]:
        """What is not quantized runs in the device's own default, if that is narrower and real, or else in float32."""
        runtime = BACKENDS[self._target.backend].runtime
        device = self._evaluator.session.backend(runtime).device(self._target.device)
        if device and device.default_dtype and not self._search.planner.machine:
            heavy = self._search.planner.outcomes(Target(runtime, device.name, device.default_dtype), HEAVY_OPS)
            if heavy and all(outcome.status is Status.OK for outcome in heavy):
                return [device.default_dtype, "float32"]
        return ["float32"]

    def _saturates(self) -> bool:
        """Whether 8-bit products overflow, here or where it is to run. With no cell to say, that is taken to be so."""
        target, planner = Target(SCENARIOS[_SATURATION].backend, self._target.device, "int8"), self._search.planner
        here = self._evaluator.session.outcomes([target.cell(_SATURATION)]) if planner.machine else []
        return not all([*planner.outcomes(target, [_SATURATION]), *here])

    def _shortfall_db(self, evaluation: Evaluation) -> float:
        """Negative for dB to spare."""
        return self._evaluator.criteria.gate.shortfall_db(evaluation.fidelity) if evaluation.fidelity else math.inf

    def _try(self, quantizer: Quantizer) -> Evaluation:
        found, preparation = [], quantizer.preparation()
        for dtype in self._float_dtypes:
            target = self._target._replace(float_dtype=dtype, is_fitted=quantizer.is_fitted)
            candidate = self._base.candidate.then(target, *preparation, quantizer)
            disabled = (*candidate.disabled_passes, *quantizer.disabled_passes())
            found.append(self._search.evaluate(candidate._replace(disabled_passes=disabled)))
            if self._search.passes(found[-1]):
                break
        self.tried += found
        is_as_good = self._shortfall_db(found[0]) < self._shortfall_db(found[-1]) + _NARROW_REST_DB
        return found[0] if is_as_good and not self._search.passes(found[-1]) else found[-1]

    def _is_worth_refining(self, evaluation: Evaluation) -> bool:
        is_inaccurate = evaluation.status is Status.WRONG and evaluation.fidelity is not None
        return is_inaccurate and not self._search.must_stop() and self._search.could_win(evaluation)

    def _is_in_reach(self, evaluation: Evaluation, reach_db: float) -> bool:
        """Each try of a generative model takes a minute, and one that is far off would end as slow as its int8."""
        search, best = self._search, self._search.best()
        is_costly = self._evaluator.model.generation and not search.by_size and best and best.target.quantization
        return not is_costly or self._shortfall_db(evaluation) < reach_db

    def _with_finer_options(self, closest: Evaluation, options: list[dict[str, object]]) -> Evaluation:
        """Each is tried on the most faithful so far. One that the tool refuses is no reason to give up."""
        for option in options:
            if not self._is_worth_refining(closest):
                break
            evaluation = self._try(replace(_quantizer_of(closest), **option))  # type: ignore[arg-type]
            if self._search.passes(evaluation) or self._shortfall_db(evaluation) < self._shortfall_db(closest):
                closest = evaluation
        return closest

    def _affordable(self, rounded: Evaluation) -> float:
        """The share of its gain over float, or int4's over int8, that it may give up and still be clearly the best."""
        in_int8 = self._target._replace(dtype="int8")
        wider = next((one for one in self._search.found if one.target == in_int8 and one.timing), self._base)
        own, in_float, to_beat = (self._search.cost(one) for one in (rounded, wider, self._search.best()))
        return (to_beat / _WORTH_A_MIX - own) / (in_float - own) if own < in_float < math.inf else math.inf

    def _next_gain_db(self, mix: Mix, evaluation: Evaluation, tries: int) -> float | None:
        """What the next mix should gain, from what this one really gave. None if it is as good as it gets."""
        shortfall = 0.0 if self._evaluator.criteria.drop_replaces_gate else self._shortfall_db(evaluation)
        # Of several mixes on the same inputs, one that only just passes has had luck. So they aim an error higher.
        lacking = shortfall + max(evaluation.fidelity.error_db if evaluation.fidelity else 0.0, _MARGIN_DB)
        if self._search.passes(evaluation):
            return mix.gain_db + lacking if lacking < -_SURPLUS_DB else None
        return mix.gain_db + min(lacking if shortfall > 0 else _STEP_DB * (tries + 1), _LARGEST_STEP_DB)

    def _with_layers_kept(self, rounded: Evaluation) -> Evaluation:
        quantizer, affordable = _quantizer_of(rounded), min(self._affordable(rounded), self._search.most_float_share)
        assert rounded.model and rounded.model.parent
        if affordable <= 0:
            return rounded
        self._search.say(f"{rounded.path().id}: measuring the error of each layer")
        try:
            layers = self._evaluator.builder.sensitivity(rounded.model.parent, quantizer)
        except BackendError as error:
            self._search.say(f"{rounded.path().id}: its layers cannot be measured: {gist(error.message, 160)}")
            return rounded
        if len(layers) < 2:
            return rounded
        mixer, mix, evaluation, best = Mixer(layers, self._search.by_size), Mix((), 0.0, 0.0), rounded, rounded
        # The answer lies between the gain of a mix that misses and that of one that passes.
        missing_db, passing_db = 0.0, math.inf
        for tries in range(_MOST_MIXES):
            if (wanted_db := self._next_gain_db(mix, evaluation, tries)) is None or self._search.must_stop():
                break
            wanted_db = wanted_db if missing_db < wanted_db < passing_db else (missing_db + passing_db) / 2
            if (mix := mixer.cheapest(wanted_db)).cost > affordable:
                mix = mixer.most_accurate_within(affordable)
            # One that promises a little too little is still built, since errors do not add up exactly.
            if not max(missing_db, wanted_db - _STEP_DB) < mix.gain_db < passing_db:
                break
            if self._search.passes(evaluation := self._try(replace(quantizer, keep=mix.keep))):
                best, passing_db = evaluation, mix.gain_db
                if self._search.by_size and best.size < _WORTH_A_MIX * rounded.size:
                    break
            elif self._search.passes(best) or self._is_worth_refining(evaluation):
                missing_db = mix.gain_db
            else:
                break
        return best

    def _with_coarser_options(self, best: Evaluation) -> Evaluation:
        search = self._search
        has_room = self._shortfall_db(best) < -_COARSER_DB and not (search.by_size or search.must_stop())
        for quantizer in _quantizer_of(best).coarser() if has_room else ():
            if search.could_win(best) and search.passes(other := self._try(quantizer)) and search.beats(other, best):
                best = other
        return best

    def _search_from(self, quantizer: Quantizer) -> Evaluation:
        assert self._base.model
        layers = self._evaluator.session.executor(quantizer.tool, "Building").run(
            quantizer.layers, self._base.model.spec
        )
        if why := quantizer.unsuited(layers):
            return Evaluation(Candidate(self._target), Status.SKIPPED, remark=why)
        # 7-bit weights cannot saturate. 8-bit ones are finer, and only the machine itself can show that they pass.
        saturates = quantizer.quantization.rounds_activations and self._saturates()
        may_risk_it = saturates and not self._search.planner.machine
        options = [*quantizer.finer_options(layers), *([{"seven_bits": False}] if may_risk_it else [])]
        if not self._evaluator.dataset.calibration:
            options = [option for option in options if not replace(quantizer, **option).is_fitted]
        if self._search.passes(best := self._try(replace(quantizer, seven_bits=saturates))):
            return self._with_coarser_options(best)
        if self._is_in_reach(best, _OPTIONS_REACH_DB):
            best = self._with_finer_options(best, options)
        if self._is_in_reach(best, _MIX_REACH_DB) and self._is_worth_refining(best):
            best = self._with_layers_kept(best)
        if self._search.passes(best):
            return best
        return min((one for one in self.tried if one.miss), key=self._shortfall_db, default=best)

    def run(self, quantizer: Quantizer) -> Evaluation:
        """The best that passes, or else the closest."""
        try:
            return self._search_from(replace(quantizer, smallest=self._search.by_size))
        except BackendError as error:
            return Evaluation(Candidate(self._target), error.status, remark=gist(error.message, 160))
