"""A path's metrics, as JSON and in words."""

from collections.abc import Sequence

from doctor.wording import count, title_of_metric
from probes.api.tasks import Score


def to_json(scores: Sequence[Score]) -> dict[str, dict[str, float]]:
    def figures(score: Score) -> dict[str, float]:
        if score.original is None:
            return {"result": score.result}
        return {
            **({"lower_is_better": True} if score.lower_is_better else {}),
            "original": score.original,
            "result": score.result,
            "error": score.error,
            "drop_error": score.drop_error,
        }

    return {
        score.name: {key: value if value is True else round(value, 6) for key, value in figures(score).items()}
        for score in scores
    }


def _in_words(score: Score) -> str:
    before = "" if score.original is None else f"{score.original:.3f} → "
    return f"{title_of_metric(score.name)} {before}{score.result:.3f}"


def headline(scores: Sequence[Score]) -> str:
    return _in_words(scores[0]) if scores else ""


def opening(scores: Sequence[Score]) -> str:
    """What follows a model's name in a verdict, before the rest of it."""
    if not scores:
        return ""
    error = f" ±{scores[0].error:.3f}" if round(scores[0].error, 3) else ""
    return f"has {headline(scores)}{error}, and "


def in_full(scores: Sequence[Score], unit: str) -> list[str]:
    """A note with every metric and its standard error."""

    every = max((score.items for score in scores), default=0)

    def told(score: Score) -> str:
        change = (
            f" (change {score.result - score.original:+.3f} ±{score.drop_error:.3f})"
            if score.original is not None
            else ""
        )
        return f"{_in_words(score)} ±{score.error:.3f}{change}" + (
            f" on {score.items} of them" if score.items < every else ""
        )

    return [f"On {count(every, unit)}: {'; '.join(map(told, scores))}."] if scores else []
