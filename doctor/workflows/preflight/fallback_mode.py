"""``fallbacks``: run the torch ops that have no kernel in a wider dtype or on the CPU, and say which."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from doctor.wording import count, place


@dataclass
class FallbackUse:
    """One op in one dtype on one device, and where it ran instead."""

    op: str
    dtype: str
    device: str
    runs_as: str
    runs_on: str
    #: The words in which torch refused it.
    message: str
    calls: int = 1

    def __str__(self) -> str:
        where = f" on {place(self.runs_on)}" if self.runs_on != self.device else ""
        asked = f"{self.op} in {self.dtype} on {place(self.device)}"
        return f"{asked} ran in {self.runs_as}{where} ({count(self.calls, 'call')})"


class FallbackUses(list[FallbackUse]):
    """In the order in which they were first taken. ``"conv2d" in used`` asks by name."""

    def record(self, op: str, dtype: str, device: str, runs_as: str, runs_on: str, message: str) -> None:
        if known := next((one for one in self if (one.op, one.dtype, one.device) == (op, dtype, device)), None):
            known.calls += 1
        else:
            self.append(FallbackUse(op, dtype, device, runs_as, runs_on, message))

    def __contains__(self, wanted: object) -> bool:
        return any(wanted in (one, one.op) for one in self)

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No op needed a fallback."


@contextmanager
def fallbacks() -> Iterator[FallbackUses]:
    """Inside the block, an op with no kernel runs wider or on the CPU, and its result comes back as asked for.

    It holds for this thread and its backward passes. Any other error passes through unchanged.
    """
    from probes.backends.torch.fallback_mode import fallback_mode

    used = FallbackUses()
    with fallback_mode(used.record):
        yield used
