"""Optimize one model: search, hold the final, and put its outcome into words."""

from collections.abc import Iterator, Sequence

from doctor.evaluation import explaining, generated, ranking
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.planning import Plan, Planner
from doctor.evaluation.profiling import explain_slowdowns
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import Dataset, shapes_of
from doctor.report import Finding, Path, Severity
from doctor.reports.summary import duration
from doctor.strategies.final import TIE, Final, timing_or_worst
from doctor.strategies.front import admitting_flags, on_the_front
from doctor.strategies.goal import Problem
from doctor.strategies.precision import PrecisionSearch
from doctor.wording import count, listed, size
from probes.api.models import BATCH
from probes.api.outcome import ELSEWHERE
from probes.api.trials import PERFECT
from probes.backends.torch.recipes import CompileOnLoad, SaveCode
from probes.runtime import npz

_NOISY = 0.15


def _why_it_lost(final: Final, loser: Evaluation, winner: Evaluation | None) -> str:
    if final.is_original(loser):
        return "the original"
    if winner is None or loser is winner:
        return ""
    if len(loser.fixed_axes) > len(winner.fixed_axes):
        return "takes fewer sizes"
    if final.by_size:
        return "larger" if loser.size > (1 + TIE) * winner.size else "no smaller"
    if loser.is_timing_spoilt:
        return "not timed"
    if timing_or_worst(loser).speedup < (1 - TIE) * timing_or_worst(winner).speedup:
        return "slower than the result"
    seems_faster = final.is_original(winner) and timing_or_worst(loser).speedup > 1 + TIE
    return "faster only within the noise" if seems_faster else "no faster"


def _paths(final: Final, search: PrecisionSearch, winner: Evaluation | None) -> list[Path]:
    """One for each target, and every other try that is on the front."""
    found, passing = search.found, final.passing()
    # On a busy machine, only the paths that pass were timed again.
    is_comparable = final.by_size or not (winner and final.is_machine_busy)
    front = on_the_front(search.everything(), winner, final.by_size) if is_comparable else []
    shown = [*found, *(one for one in front if one not in found)]
    paths = []
    for one in sorted(shown, key=lambda one: (one is not winner, one not in passing, -timing_or_worst(one).speedup)):
        path = one.measured_path(_why_it_lost(final, one, winner))
        if one not in found:
            path = path._replace(variant=f"{path.variant or 'static'}-{path.snr_db}dB")
        if one in front and (flags := admitting_flags(search.evaluator, one)):
            reason = f"{path.reason}; passes with {listed(flags, 'or')}"
            path = path._replace(reason=reason, measured={**(path.measured or {}), "passes_with": flags})
        paths.append(path)
    return paths


def _verdict(final: Final, search: PrecisionSearch, winner: Evaluation, path: Path) -> str:
    if final.is_original(winner):
        how = "as repaired" if winner.model and winner.model.changes else "as it is"
        if search.is_cut_short:
            return f"is kept {how}: the budget was spent before a better path was found"
        wins = "is smaller" if final.by_size else "beats it by more than the noise"
        return f"is kept {how}: no path that passes {wins}"
    fidelity = "with the same results on these inputs" if path.snr_db == PERFECT else f"at {path.snr_db} dB"
    speedup = (path.measured or {}).get("speedup") or 0  # as the table rounds it
    gain = f"takes {size(winner.size)}" if final.by_size else f"runs {speedup:.2f}x as fast"
    if winner.generated and not final.by_size:
        gain = f"generates {speedup:.2f}x as fast"
    elif search.evaluator.model.why_one_pass and not final.by_size:
        gain += " in one forward pass"
    if final.is_machine_busy and not final.by_size:
        gain = f"{gain} on one thread" if final.is_by_cpu_time else "runs, at a speed that was not measured,"
    if winner.fidelity and winner.fidelity.equal is not None and path.snr_db != PERFECT:
        equal = f"with {winner.fidelity.equal:.1%} of its integers equal"
        fidelity = equal if winner.fidelity.output == winner.fidelity.least_equal else f"{fidelity} and {equal}"
    emulated = f", which computes in {path.runs_as} here" if path.runs_as and path.runs_as not in ELSEWHERE else ""
    return f"{gain} with {ranking.describe(path)}{emulated}, {fidelity}"


def _caveats(final: Final, winner: Evaluation) -> Iterator[Finding]:
    timing = timing_or_worst(winner)
    if CompileOnLoad() in winner.candidate.recipes:
        cause = "torch.compile builds its kernels at the first call, and again for a new size. That can take minutes."
        fix = "Give the machine that loads it a C++ compiler, or Triton for a GPU."
        yield Finding("compiles-on-load", Severity.WARNING, "The result compiles itself as it starts", cause, fix)
    if SaveCode() in winner.candidate.recipes:
        cause = "No export was right, so the folder runs your function again and gives it the measured weights."
        fix = "Keep the packages and data files that the function reads within its reach."
        yield Finding("needs-its-code", Severity.WARNING, "The result builds the model with your own code", cause, fix)
        return
    if final.is_machine_busy:
        how = "by CPU time on one thread" if final.is_by_cpu_time else "too roughly to give a figure"
        cause = "Waiting for a core harms some runtimes far more than others, so the usual timing would mislead."
        title = f"Other programs were using the cores, so the paths were timed {how}"
        yield Finding("noisy-timing", Severity.WARNING, title, cause, "Run it again on a quiet machine.")
    elif timing.spread > _NOISY:
        title = f"The timings varied by {timing.spread:.0%} from round to round"
        cause = "Other programs were probably using the machine. That harms some runtimes far more than others."
        yield Finding("noisy-timing", Severity.WARNING, title, cause, "Run it again on a quiet machine.")
    if not (final.by_size or final.is_original(winner) or timing.is_clearly_faster):
        cause = f"It has {timing.speedup:.2f}x the speed. The original's own path is ruled out, or cannot be saved."
        yield Finding(
            "no-gain",
            Severity.WARNING,
            "The result is not clearly faster than the original",
            cause,
            "Allow more paths.",
        )


def _sizes_refused(winner: Evaluation) -> list[str]:
    assert winner.model
    takes = "; ".join(f"{spec.name} {spec.describe()}" for spec in winner.model.inputs)
    if not winner.fixed_axes:
        has_fixed_rows = any(spec.dims and 0 not in spec.dynamic_axes for spec in winner.model.inputs)
        return [f"It takes {takes}, and refuses other sizes."] * (has_fixed_rows and winner.model.has_guessed_axes)
    kept = "Only the batch is dynamic" if winner.model.axes == [BATCH] else f"It fixes {listed(winner.fixed_axes)}"
    return [f"{kept}: no export was right at other sizes. It takes {takes}, and refuses the rest."]


def _when_served(winner: Evaluation) -> list[str]:
    if not (serving := winner.serving):
        return []
    told = [f"loads in {duration(serving.load_ms)}"]
    told += [f"takes {duration(serving.median_ms)} a call ({duration(serving.p95_ms)} at the 95th percentile)"]
    told = [] if winner.is_serving_spoilt else told
    told += [f"peaks at {size(serving.peak_bytes)}"] if serving.peak_bytes else []
    return [f"By itself in a fresh process, it {listed(told)}."] if told else []


def _timed_call(dataset: Dataset) -> str:
    if dataset.timed_generation:
        call = npz.load(dataset.timed_generation.inputs)
        prompt = f"a prompt of {call['input_ids'].size}" if "input_ids" in call else "a recording"
        return f"{count(int(call['max_new_tokens']), 'new token')} after {prompt}, against generate()"
    return f"one call ({', '.join('x'.join(map(str, shape)) or '1' for shape in shapes_of(dataset.timed).values())})"


def _within_reach(paths: Sequence[Path]) -> list[str]:
    """The most faithful path that is better than the winner and missed the gate."""
    admitted = [path for path in paths if (path.measured or {}).get("passes_with")]
    if not (closest := max(admitted, key=lambda path: path.snr_db or 0, default=None)):
        return []
    return [f"{closest.id} misses the gate, and passes with {listed((closest.measured or {})['passes_with'], 'or')}."]


def optimize(problem: Problem, planner: Planner, plans: Sequence[Plan]) -> ModelResult:
    evaluator, search = problem.evaluator, PrecisionSearch(problem, planner)
    search.run_all([one for one in plans if not one.reason])
    final = Final(problem, search)
    winner = final.winner()
    if problem.goal.aim == "speed" and not (final.is_machine_busy or problem.budget.is_spent or evaluator.networks):
        explain_slowdowns(evaluator, search.with_their_bases())
    paths = _paths(final, search, winner) + [one.path() for one in plans if one.reason]
    cells = list(planner.cells.values())
    if winner is None or winner.model is None:
        findings = explaining.findings(
            evaluator, [(explaining.explain(evaluator, one), one.path()) for one in search.found]
        )
        notes = [*_within_reach(paths), *search.notes()]
        return ModelResult("has no path that works and passes", paths, None, findings, cells, notes)
    findings = [*_caveats(final, winner), *explaining.findings(evaluator, [(winner, paths[0])])]
    findings += evaluator.metric_warnings(winner)
    threads = 1 if final.is_by_cpu_time else evaluator.trials.threads
    timed = f"Timed in turns on {_timed_call(evaluator.dataset)}, with {count(threads, 'thread')}."
    notes, few_inputs = problem.output.coverage(winner)
    verdict, changes = _verdict(final, search, winner, paths[0]), winner.model.changes
    if winner.generated:
        notes += generated.in_words(winner.generated)
        findings += generated.caveats(evaluator, winner)
    on_sizes, other_winners = final.at_other_sizes(winner)
    findings += other_winners
    notes += [timed, *on_sizes, *_when_served(winner), *_sizes_refused(winner), *_within_reach(paths), *search.notes()]
    result = ModelResult(verdict, paths, paths[0], findings + few_inputs, cells, notes, changes)
    return result._replace(scores=winner.scores, usage=problem.output.usage(winner))
