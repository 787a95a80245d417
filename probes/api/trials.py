"""What a worker is asked when it tries a model on inputs, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from probes.api.models import RunnerConfig, Target
from probes.api.tasks import Score, Scoring

#: In dB, it stands for no difference at all, which JSON could not hold as infinity. Its negative is for NaN.
PERFECT = 300.0

#: A float input of at most this many values may be a setting, such as a size or a rate, and not a signal.
MOST_IN_A_SETTING = 8


class Corner(NamedTuple):
    """A kind of input that few users give. A result that is wrong on it may refuse it, and still pass."""

    input: str
    kind: Literal["empty", "negative", "all-padding"]
    #: For a mask: the value that marks a real position.
    real: float = 1.0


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
    #: For a stress case: what was done to the typical call, as in "with inputs of zero".
    stress: str = ""
    #: Its values lie far outside the real ones, so only a path that gives up no precision is held to it.
    extreme: bool = False
    #: For a stress case that only asks if a setting is frozen: the file of the original's outputs on the typical call.
    expected_if_frozen: str = ""
    corner: Corner | None = None
    #: For a call that the user gave: the file with what is known of each of its items, and how many they are.
    annotations: str = ""
    items: int = 0
    #: For a prompt with the original's continuation: the file of the call that leaves the model to itself.
    free: str = ""

    @property
    def noise_floor_file(self) -> str:
        """The file with how far the original moves by itself on this call. It is there only if it moves."""
        return f"{self.expected}.floor.npz"


class Weakest(NamedTuple):
    """The call of an output, or the part of it, that is furthest from the original's."""

    snr_db: float = PERFECT
    output: str = ""
    #: Its position among the calls.
    call: int = 0
    #: What is wrong with it, if no number can say.
    problem: str = ""
    part: str = ""

    def describe(self) -> str:
        return f"output '{self.output}' {self.problem or f'has {self.snr_db:.1f} dB'} {self.part}".strip()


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
    #: The standard error of ``agreement``.
    agreement_error: float = 0.0
    #: On the first call alone.
    first_db: float = PERFECT

    #: The dB that ``snr_db`` lacks through the original's own noise, or because the output holds integers.
    excused_db: float = 0.0
    #: For integers, booleans and texts: the share that is equal, and the output in which that is the least.
    equal: float | None = None
    least_equal: str = ""
    weakest_call: Weakest = Weakest()
    weakest_part: Weakest = Weakest()
    #: The outputs that had no value to compare on any call.
    empty: tuple[str, ...] = ()

    @property
    def judged_db(self) -> float:
        return self.snr_db + self.excused_db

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
    #: The ops of a replayed float16 program whose results do not fit it.
    overflows: Sequence[str] = ()
    #: Why the program could not be watched for those.
    why_unwatched: str = ""


class KernelTime(NamedTuple):
    """What one node took in one call."""

    op: str
    #: A product or a convolution, a change of dtype or device, or anything else.
    role: Literal["product", "conversion", "other"]
    #: The narrowest that it computes in, with ``int8`` for any 8-bit integer.
    dtype: str
    milliseconds: float
    #: The runtime's name for the code that ran it, if it tells.
    implementation: str = ""


class ServingStats(NamedTuple):
    """What a model costs a process that has it to itself."""

    #: With what the first call takes beyond a usual one, since a runtime may compile only then.
    load_ms: float
    median_ms: float
    p95_ms: float
    #: Of the whole process, with its runtime. None where the system does not say.
    peak_bytes: int | None


class TrialRequest(NamedTuple):
    config: RunnerConfig
    target: Target
    samples: Sequence[Sample]
    edge_cases: Sequence[Sample] = ()
    logits: Sequence[str] = ()
    #: This is the original: its outputs are written to each sample's ``expected``.
    records: bool = False
    #: It may draw random numbers, so it runs several times on each call.
    is_random: bool = False
    #: If the first few samples stay below this, the others are spared.
    early_stop_db: float = -PERFECT
    #: The sample to time, how often, and the milliseconds above which the model cannot win.
    timed: Sample | None = None
    turns: int = 1
    time_to_beat: float = math.inf
    #: In a fresh process: the sample on which its ``ServingStats`` is measured, before any other has run.
    served: Sample | None = None
    scoring: Scoring | None = None
    #: An output of another length than the original's, such as one box fewer, is left for the metric to judge.
    lengths_may_differ: bool = False
    #: False if no softmax follows the output "logits", so that their level counts too.
    has_softmax: bool = True
    #: For a generative model: calls of its decoder alone, by which to ask what the runtime did.
    decoder_calls: Sequence[str] = ()


class Trial(NamedTuple):
    """A model that loaded, and how it did."""

    #: The samples on which it failed, each with the runtime's message.
    failures: Sequence[tuple[Sample, str]] = ()
    #: On the samples together. None if there was nothing to compare with.
    fidelity: Fidelity | None = None
    #: The samples that went into it.
    compared: Sequence[Sample] = ()
    edge_cases: Sequence[tuple[Sample, Fidelity]] = ()
    #: The outputs that held NaN on a sample that had nothing to be compared with.
    nan_outputs: Sequence[str] = ()
    all_finite: bool = True
    placement: Placement = Placement()
    milliseconds: float | None = None
    #: For an original that may be random: the dB between its own runs on the first call.
    noise_floor_db: float = PERFECT
    #: The task's metrics on the samples. None if it was not scored, and empty with a reason if that failed.
    scores: Sequence[Score] | None = None
    why_unscored: str = ""
    serving: ServingStats | None = None
