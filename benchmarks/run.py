"""What ``doctor run`` adds to a training step of MiniLM, and whether its memory grows with the steps.

The three ways take turns, each in a new process. ``python benchmarks/run.py [BATCH TOKENS]``.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS, WARM_STEPS, STEPS, LONG_STEPS = 3, 3, 15, 200
WAYS = {
    "plain": [],
    "watched": ["-m", "doctor", "run", "--steps", "9999", "--seconds", "9999"],
    "--fix": ["-m", "doctor", "run", "--fix"],
}


def train(steps, batch, tokens, output):
    import psutil
    import torch
    from transformers import AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_pretrained(MODEL).train()
    optimizer, seconds, memory = torch.optim.AdamW(model.parameters(), 1e-5), [], []
    for _ in range(steps):
        ids, start = torch.randint(1000, 20000, (batch, tokens)), time.perf_counter()
        loss = model(ids, torch.ones_like(ids)).last_hidden_state.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        memory.append(psutil.Process().memory_info().rss / 1e6)
    Path(output).write_text(json.dumps({"seconds": seconds, "memory": memory, "loss": loss.item()}))


def measure(way, steps, size):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        arguments = [*WAYS[way], __file__, "train", steps, *size, output]
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return json.loads(output.read_text())


def main(size):
    rounds = [{way: measure(way, STEPS, size) for way in WAYS} for _ in range(ROUNDS)]
    times = {way: [statistics.median(one[way]["seconds"][WARM_STEPS:]) for one in rounds] for way in WAYS}
    print(f"{MODEL}, {size[0]} x {size[1]} tokens, AdamW")
    for way, own in times.items():
        ratios = sorted(one / plain for one, plain in zip(own, times["plain"], strict=True))
        print(
            f"{way:8} {statistics.median(own) * 1e3:6.0f} ms  {statistics.median(ratios):.2f}x"
            f" ({ratios[0]:.2f} to {ratios[-1]:.2f}), last loss {rounds[0][way]['loss']!r}"
        )
    for way in WAYS:
        memory, quarter = measure(way, LONG_STEPS, (2, 16))["memory"], LONG_STEPS // 4
        early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
        print(f"{way:8} {early:.0f} MB in the second quarter of {LONG_STEPS} small steps, {late:.0f} MB in the last")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*map(int, sys.argv[2:5]), sys.argv[5])
    else:
        main([int(word) for word in sys.argv[1:]] or [8, 64])
