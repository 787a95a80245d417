"""``doctor optimize`` against the paths built by hand, on inputs that neither saw: ``optimize.py [MODEL ...]``."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import samples
from by_hand import CASES, PATHS, ByHand, onnx_file
from timing import DOCTOR, seconds, table, watched

import doctor

GATE_DB, AGREEMENT, ROUNDS, FINAL_ROUNDS = 20, 0.95, 9, 45
USUAL = ("minilm", "resnet", "t5", "sst2", "dinov2")
#: What is built by hand for each advice that ``doctor`` may give.
FLOAT_PATHS = {
    ("torch", "float32"): "torch_eager",
    ("torch", "bfloat16"): "torch_bfloat16",
    ("onnxruntime", "float32"): "onnxruntime_float32",
    ("openvino", "float32"): "openvino_float32",
    ("openvino", "bfloat16"): "openvino_untuned",
    ("openvino", "float16"): "openvino_untuned",
}


def _softmax(values):
    powers = np.exp(values - values.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def fidelity(run, calls, expected, names):
    """The worst output's dB, and the top-1 agreement. Worked out here again, to be independent of the product."""
    signal, noise, agreeing, decided = np.zeros(len(names)), np.zeros(len(names)), 0, 0
    for number, (call, truths) in enumerate(zip(calls, expected, strict=True)):
        for position, (true, got) in enumerate(zip(truths, run(call), strict=True)):
            if "attention_mask" in call and true.ndim == 3:
                true, got = true[call["attention_mask"] > 0], got[call["attention_mask"] > 0]
            true, got = true.astype(np.float64), got.astype(np.float64)
            if names[position] == "logits":
                true, got = _softmax(true), _softmax(got)
                top = np.partition(true, -2)[..., -2:]
                clear = top[..., 0] < 0.9 * top[..., 1]
                agreeing += (clear & (true.argmax(-1) == got.argmax(-1))).sum()
                decided += clear.sum()
            signal[position] += np.square(true).sum()
            noise[position] += np.square(true - got).sum()
        if number == 7 and min(signal / (noise + 1e-30)) < 10:  # far from the gate
            break
    return float(min(10 * np.log10(signal / (noise + 1e-30)))), agreeing / decided if decided else 1.0


def turn(run, call):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        run(call)
        times.append(time.perf_counter() - start)
    time.sleep(0.1)  # for its threads to stop spinning
    return statistics.median(times[1:])


def in_turns(runs, call, rounds):
    """A function that gives one path's speed over another's in each round."""
    timed = [{path: turn(run, call) for path, run in runs.items()} for _ in range(rounds)]
    return lambda path, over: [times[over] / times[path] for times in timed]


def built(hand, calls, expected):
    """The float paths and those that pass the gate, and the names of the latter. A very slow one is not judged."""
    runs, passing, eager = {}, [], turn(hand.torch_eager(), calls[0])
    for name in PATHS:
        if run := getattr(hand, name)():
            try:
                slow = turn(run, calls[0]) > 3 * eager
            except RuntimeError as error:  # as OpenVINO's int8 weights do under ONEDNN_MAX_CPU_ISA=AVX2
                print(f"{name}: fails: {error}", file=sys.stderr)
                continue
            snr_db, agreement = (0, 0) if slow else fidelity(run, calls, expected, hand.outputs)
            print(f"{name}: {'too slow' if slow else f'{snr_db:.1f} dB, {agreement:.0%}'}", file=sys.stderr)
            if snr_db >= GATE_DB and agreement >= AGREEMENT:
                passing.append(name)
            if name in passing or (name in FLOAT_PATHS.values() and not slow):
                runs[name] = run
    return runs, passing


def optimized(case, inputs, output, *flags):
    """The command's seconds, its peak memory, and what it chose."""
    model = onnx_file(case) if case.onnx else case.hub
    took, peak, printed = watched(
        [*DOCTOR, "optimize", model, *case.flags, "--inputs", inputs, "-o", output, *flags, "--json"]
    )
    return took, peak, json.loads(printed)["chosen"]


def as_function(folder):
    loaded = doctor.load(folder)
    return lambda call: list(loaded(**call).values())


def compare(name, folder):
    """Its row of the table, its ratio, and further lines."""
    case = CASES[name]
    inputs = samples.write(folder, case.pictures, 96 if case.pictures else 64)
    took, peak, chosen = optimized(case, inputs, folder / "out")
    ours, lines = {"ours": as_function(folder / "out")}, []
    if name == "minilm":
        again, _, _ = optimized(case, inputs, folder / "strict", "--fidelity", "strict")
        lines.append(f"minilm, once more with --fidelity strict: {again:.0f} s")
        for repeat in ("second", "third"):
            optimized(case, inputs, folder / repeat, "--no-cache")
            ours[repeat] = as_function(folder / repeat)
    hand = ByHand(case, folder)
    calls = hand.calls(192 if "Image" in case.kind else 64, unseen=True)
    expected = list(map(hand.torch_eager(), calls))
    others, passing = built(hand, calls, expected)
    runs = {**ours, **others}
    snr_db, agreement = fidelity(runs["ours"], calls, expected, hand.outputs)
    typical = sorted(calls, key=lambda call: sum(values.size for values in call.values()))[len(calls) // 2]
    heats = in_turns(others, typical, ROUNDS)
    best, fastest = (
        max(paths, key=lambda path: statistics.median(heats(path, "torch_eager")))
        for paths in (passing, [path for path in FLOAT_PATHS.values() if path in others])
    )
    advice = json.loads(watched([*DOCTOR, "--json"])[2])["chosen"]
    advised = FLOAT_PATHS[advice["backend"], advice["dtype"]]
    # The fastest of several equal paths has had luck, so the figures come from new rounds.
    finalists = (*ours, best, fastest, advised, "openvino_untuned", "torch_eager")
    final = in_turns({path: runs[path] for path in finalists}, typical, FINAL_ROUNDS)

    def speed(path, over="torch_eager"):
        return statistics.median(final(path, over))

    low, middle, high = statistics.quantiles(final("ours", best), n=4)
    if snr_db < GATE_DB or agreement < AGREEMENT:
        lines.append(f"{name}: the result misses the gate on the unseen inputs")
    lines.append(f"{name}, over OpenVINO untuned: {speed('ours', 'openvino_untuned'):.2f}×")
    if not case.onnx:
        lines.append(f"{name}, `doctor`'s advice ({advised}) over {fastest}: {speed(advised, fastest):.2f}×")
    if name == "minilm":
        alone = seconds([sys.executable, str(Path(__file__).with_name("by_hand.py")), name, best])
        lines.append(f"minilm, the command over a script that builds only {best}: {took / alone:.1f}×")
        lines.append(f"minilm, three runs: {', '.join(f'{speed(path):.2f}×' for path in ours)}")
    row = (
        name,
        f"`{chosen['id']}`",
        f"{chosen['speedup']:.2f}×, {speed('ours'):.2f}×",
        f"{best.replace('_', ' ')}, {speed(best):.2f}×",
        f"{middle:.2f}× ({low:.2f} to {high:.2f})",
        f"{chosen['snr_db']:.1f}, {snr_db:.1f}" + (f" ({agreement:.0%})" if "logits" in hand.outputs else ""),
        f"{took:.0f} s",
        f"{peak / 1e9:.1f} GB",
    )
    return row, middle, lines


if __name__ == "__main__":
    results = []
    for wanted in sys.argv[1:] or USUAL:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # NNCF prints tables
            results.append(compare(wanted, Path(scratch)))
            print(results[-1], file=sys.stderr)
    rows, ratios, lines = zip(*results, strict=True)
    head = ("Model", "Chosen", "Speed-up claimed, measured", "Best by hand", "Ratio (quartiles)", "dB claimed, unseen")
    table((*head, "Command", "Memory"), *rows)
    print(
        f"Geometric mean: {statistics.geometric_mean(ratios):.2f}×",
        *(line for each in lines for line in each),
        sep="\n",
    )
