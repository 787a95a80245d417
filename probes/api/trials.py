"""What a worker is asked when it tries a model on inputs, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from probes.api.models import RunnerConfig, Target

#: In dB, it stands for no difference at all, which JSON could not hold as infinity. Its negative is for NaN.
PERFECT = 300.0


class Sample(NamedTuple):
    """One call of a model, as .npz files."""

    inputs: str
    #: The original's outputs. The file is there once the original has run on this call.
    expected: str
    #: What to call it in a message, if the user gave it.
    name: str = ""
    #: The calls that came of one input, such as a prompt, share it.
    group: str = ""
    #: It is another sample with a dynamic axis at another size.
    resized: bool = False
    #: It counts only if the original takes it.
    optional: bool = False


class Fidelity(NamedTuple):
    """How close a model's outputs are to the original's."""

    snr_db: float
    #: The worst output, and what is wrong with it if no number can say.
    output: str = ""
    mismatch: str = ""
    #: For logits: how often the top choice is the original's.
    agreement: float | None = None
    #: The standard error of ``snr_db`` over the calls, and how many there were.
    error_db: float = 0.0
    calls: int = 0
    #: On the first call alone.
    first_db: float = PERFECT

    def describe(self) -> str:
        return f"output '{self.output}' {self.mismatch or f'has {self.snr_db:.1f} dB against the original'}"


class Placement(NamedTuple):
    """What a runtime really did with a model, where that is not what was asked for."""

    #: The dtype or the device that stood in for the target's.
    runs_as: str | None = None
    #: The nodes that an accelerator left to the CPU.
    on_cpu: Sequence[str] = ()
    #: The runtime cannot run here, so its program was replayed by other means.
    replayed: bool = False


class TrialRequest(NamedTuple):
    config: RunnerConfig
    target: Target
    samples: Sequence[Sample]
    edge_cases: Sequence[Sample] = ()
    logits: Sequence[str] = ()
    #: This is the original: its outputs are written to each sample's ``expected``.
    records: bool = False
    #: If the first few samples stay below this, the others are spared.
    early_stop_db: float = -PERFECT
    #: The sample to time, how often, and the milliseconds above which the model cannot win.
    timed: Sample | None = None
    turns: int = 1
    time_to_beat: float = math.inf


class Trial(NamedTuple):
    """A model that loaded, and how it did."""

    #: The samples on which it failed, each with the runtime's message.
    failures: Sequence[tuple[Sample, str]] = ()
    #: On the samples, and on the edge cases. None where there was nothing to compare with.
    fidelity: Fidelity | None = None
    edge_fidelity: Fidelity | None = None
    #: The outputs that held NaN on a sample that had nothing to be compared with.
    nan_outputs: Sequence[str] = ()
    all_finite: bool = True
    placement: Placement = Placement()
    milliseconds: float | None = None
