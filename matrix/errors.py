"""The error for what the user can put right."""

from collections.abc import Iterable


class UsageError(ValueError):
    """Bad usage or unreadable input. The message is all that the user needs: it exits with 2."""


def suggestion(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that names the nearest known name, or ``otherwise`` if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(known), n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else otherwise
