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

GATE_DB, AGREEMENT, ROUNDS = 20, 0.95, 15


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


def passing(hand, calls, expected):
    """The paths that pass the gate, with their dB. One that is three times slower than eager is not judged."""
    found, eager = {}, turn(hand.torch_eager(), calls[0])
    for name in PATHS:
        if run := getattr(hand, name)():
            slow = turn(run, calls[0]) > 3 * eager
            snr_db, agreement = (0, 0) if slow else fidelity(run, calls, expected, hand.outputs)
            print(f"{name}: {'too slow' if slow else f'{snr_db:.1f} dB, {agreement:.0%}'}", file=sys.stderr)
            if snr_db >= GATE_DB and agreement >= AGREEMENT:
                found[name] = run, snr_db
    return found


def compare(name, folder):
    case = CASES[name]
    inputs = samples.write(folder, case.pictures, 96 if case.pictures else 64)
    model = onnx_file(case) if case.onnx else case.hub
    command = [
        *DOCTOR,
        "optimize",
        model,
        *case.flags,
        "--inputs",
        inputs,
        "-o",
        folder / "out",
        "--no-cache",
        "--json",
    ]
    took, peak, printed = watched(command)
    chosen, loaded = json.loads(printed)["chosen"], doctor.load(folder / "out")
    hand = ByHand(case, folder)
    calls = hand.calls(48 if case.pictures else 64, unseen=True)
    expected = list(map(hand.torch_eager(), calls))
    others = passing(hand, calls, expected)
    runs = {"ours": lambda call: list(loaded(**call).values()), **{path: run for path, (run, _) in others.items()}}
    snr_db, agreement = fidelity(runs["ours"], calls, expected, hand.outputs)
    rounds = [{path: turn(run, calls[0]) for path, run in runs.items()} for _ in range(ROUNDS)]
    gain = {path: statistics.median(times["torch_eager"] / times[path] for times in rounds) for path in runs}
    best = max(others, key=gain.__getitem__)
    low, middle, high = statistics.quantiles([times[best] / times["ours"] for times in rounds], n=4)
    alone = (
        seconds([sys.executable, str(Path(__file__).with_name("by_hand.py")), name, best]) if name == "minilm" else 0
    )
    return (
        name,
        f"`{chosen['id']}`, {gain['ours']:.2f}×",
        f"{best.replace('_', ' ')}, {gain[best]:.2f}×",
        f"{middle:.2f}× ({low:.2f} to {high:.2f})",
        f"{chosen['snr_db']:.1f}",
        f"{snr_db:.1f}" + f", {agreement:.0%}" * ("logits" in hand.outputs),
        f"{took:.0f} s" + (f", {took / alone:.1f}× the script" if alone else ""),
        f"{peak / 1e9:.1f} GB",
    )


if __name__ == "__main__":
    rows = []
    for wanted in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # NNCF prints tables
            rows.append(compare(wanted, Path(scratch)))
            print(rows[-1], file=sys.stderr)
    head = ("Model", "Chosen", "Best by hand", "Ratio (quartiles)", "dB claimed", "dB unseen", "Command", "Memory")
    table(head, *rows)
