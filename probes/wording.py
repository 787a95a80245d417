"""The pieces of language that a fault's detail needs where it is made."""

from __future__ import annotations

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listed(names: Iterable[str], word: str = "and") -> str:
    """``a, b and c``."""
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} {word} {last}" if most else last


def suggestion(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that names the nearest known name, or ``otherwise`` if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(known), n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else otherwise
