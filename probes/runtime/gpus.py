"""What nvidia-smi says of the GPUs."""

from __future__ import annotations

from probes.runtime.cores import output_of

#: The first compute capability with TensorFloat-32 and bfloat16.
AMPERE = 8.0


def query(fields: str) -> str:
    return output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")


def capabilities() -> list[float]:
    """Empty for an old driver, which refuses the question."""
    try:
        return [float(word) for word in query("compute_cap").split()]
    except ValueError:
        return []
