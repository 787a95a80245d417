"""A repeated ``preflight`` on MiniLM against copying it to that dtype and running it once: time, then memory."""

import copy
import threading
import time
from collections.abc import Callable

import psutil
import torch
import transformers
from timing import report, table

import doctor

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModel.from_pretrained(NAME)
texts = ["A short sentence.", "A somewhat longer sentence, which pads the others in its batch."] * 2
inputs = dict(
    transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding="max_length", max_length=32, return_tensors="pt")
)


def by_hand(dtype: torch.dtype) -> None:
    with torch.no_grad():
        copy.deepcopy(model).to(dtype)(**inputs)


def checked(dtype: torch.dtype) -> None:
    doctor.preflight(model, inputs, dtype=dtype).require()


def seconds(work: Callable[[torch.dtype], None], dtype: torch.dtype) -> float:
    start = time.perf_counter()
    work(dtype)
    return time.perf_counter() - start


def peak(dtype: torch.dtype) -> int:
    """Above the process as it is, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=sample)
    thread.start()
    checked(dtype)
    done.set()
    thread.join()
    return max(sizes) - sizes[0]


# Memory comes first, while the allocator holds nothing that a copy of the weights could reuse.
doctor.preflight(torch.nn.Linear(2, 2), torch.ones(2), dtype="float16")
with torch.no_grad():
    model(**inputs)
weights = sum(weight.nbytes for weight in model.parameters())
for weight in model.parameters():
    weight.sum()  # they are mapped from their file, and count only once they are read
grown = peak(torch.float16)
table(
    ("What", "Peak growth", "The weights", "Ratio"),
    ("`preflight` in float16", f"{grown / 1e6:.0f} MB", f"{weights / 1e6:.0f} MB", f"{grown / weights:.2f}×"),
)
for dtype in (torch.float16, torch.bfloat16, torch.float32):
    ours, theirs = zip(*[(seconds(checked, dtype), seconds(by_hand, dtype)) for _ in range(10)][1:], strict=True)
    print()
    report(f"`preflight` in {str(dtype)[6:]}", ours, "A copy in that dtype, run once", theirs)
