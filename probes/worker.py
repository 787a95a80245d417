"""The worker loop: read a job, run it, write the answer, until the pool closes the pipe."""

from __future__ import annotations

import faulthandler
import json
import os
import queue
import sys
import threading
import warnings
from contextlib import suppress
from importlib import import_module
from typing import IO

from probes.api.jobs import progress_listeners, reply_to
from probes.protocol import MARK, PROGRESS
from probes.runtime import loading


def _private_channel() -> tuple[IO[bytes], IO[bytes]]:
    """Keep the pipes for the protocol. What libraries print goes to the log, and they read nothing."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, answers


def _die_with_parent() -> None:
    """Have Linux end this process with its parent, even if a library hangs holding the GIL."""
    if sys.platform == "linux":
        import ctypes

        pr_set_pdeathsig, sigkill = 1, 9
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, sigkill)


def _listen(requests: IO[bytes], batches: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the pool is gone, however it went; this ends a busy worker too."""
    for line in requests:
        batches.put(line)
    os._exit(0)


def _import_numpy() -> None:
    """With one BLAS thread: a pool of them spins as it starts, and the references are tiny. Backends keep theirs."""
    with suppress(Exception):  # the backend that needs it will fail in the same way, and say so
        if "OPENBLAS_NUM_THREADS" not in os.environ:
            os.environ["OPENBLAS_NUM_THREADS"] = "1"
            try:
                import_module("numpy")
            finally:
                del os.environ["OPENBLAS_NUM_THREADS"]


def main() -> None:
    requests, answers = _private_channel()
    _die_with_parent()
    faulthandler.enable(all_threads=False)
    warnings.simplefilter("ignore")
    loading.send_nothing()
    _import_numpy()
    os.environ["TQDM_DISABLE"] = "1"  # nobody sees the bars, and coremltools draws three for every cell
    batches: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, batches), daemon=True).start()

    def send(mark: bytes, text: str) -> None:
        answers.write(b"\n" + mark + text.encode() + b"\n")
        answers.flush()

    progress_listeners.append(lambda line: send(PROGRESS, json.dumps(line)))
    while True:
        calls = json.loads(batches.get())
        for call in calls:
            reply = reply_to(call)
            if call is calls[-1]:  # before the pool hears that this worker is idle
                loading.release_devices()
            send(MARK, reply)
