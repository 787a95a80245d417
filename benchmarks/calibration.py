"""The memory that ``check_calibration`` holds, in items, as the data grows."""

import tracemalloc
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from timing import table

import doctor

SHAPE = (1, 3, 512, 512)
ITEM_BYTES = 4 * int(np.prod(SHAPE))


class Pictures:
    """Makes each item when it is asked for, and counts those that are still alive."""

    def __init__(self, size: int) -> None:
        self.size, self.most = size, 0
        self._made: list[weakref.ref[np.ndarray]] = []

    def _make(self, seed: int) -> np.ndarray:
        item = np.random.default_rng(seed).random(SHAPE, np.float32)
        self._made = [*(earlier for earlier in self._made if earlier() is not None), weakref.ref(item)]
        self.most = max(self.most, len(self._made))
        return item

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._make, range(self.size))


model = torch.nn.Conv2d(3, 4, 3, stride=8)
doctor.check_calibration(model, Pictures(2), torch.from_numpy).require()
rows = []
for size in (10, 300):
    data = Pictures(size)
    tracemalloc.start()
    doctor.check_calibration(model, data, torch.from_numpy).require()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows.append((f"{size:,}", str(data.most), f"{peak / 1e6:.1f} MB", f"{peak / ITEM_BYTES:.1f}"))
table(("Items", "Most alive at once", "Peak of Python's and numpy's memory", "In items"), *rows)
