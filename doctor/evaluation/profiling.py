"""Ask a runtime's profiler why a lower precision is no faster than float32."""

import math
from collections.abc import Sequence
from functools import cache

from doctor.diagnosis import slowdowns
from doctor.evaluation.benchmark import LEAST_GAIN
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from probes.api.errors import BackendError
from probes.api.trials import KernelTime
from probes.runtime import trial


def explain_slowdowns(evaluator: Evaluator, pairs: Sequence[tuple[Evaluation, Evaluation]]) -> None:
    """Each pair is a lower precision and float32 on one runtime. The first gets its ``slowdown``, if it has one."""

    @cache
    def profile(evaluation: Evaluation) -> list[KernelTime]:
        assert evaluation.run and evaluation.model
        config = evaluation.run.config
        executor = evaluator.session.executor(config.runtime, "Profiling", evaluation.model.isolation)
        try:
            return executor.run(trial.profile, config, evaluator.dataset.timed)
        except BackendError:
            return []

    for lower, full in pairs:
        if lower.timing and full.timing and lower.timing.speedup < LEAST_GAIN * full.timing.speedup:
            features, size_share = evaluator.session.stack.cpu_features, lower.size / (full.size or math.inf)
            lower.slowdown = slowdowns.explain(lower.target, profile(lower), profile(full), features, size_share)
