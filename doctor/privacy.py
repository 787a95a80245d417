"""Reports get pasted into public trackers: no home folder, and no tokens."""

import os
import re
from collections.abc import Callable
from typing import Any

_TOKEN = r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|sk-[\w-]{20,})|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
_ANY_HOME = (
    r"""(?:(?:/[\w.-]+){0,4}/(?:home|Users)/+[^\\/\s"']+|[A-Za-z]:[\\/]+Users[\\/]+[^\\/\n"':]{1,40})(?=[\\/])"""
)
_SECRET_NAMES = ("TOKEN", "SECRET", "PASSWORD", "API_KEY")
_SHORTEST_SECRET = 12


def without_any_home(text: str) -> str:
    """For text from another machine, whose home folder is not this one's."""
    return re.sub(_ANY_HOME, "~", text)


def scrubber() -> Callable[[str], str]:
    home = os.path.expanduser("~").rstrip("/\\")
    # On Windows it is also spelled with slashes, and with doubled backslashes in what Python prints.
    spellings = {home, os.path.realpath(home), home.replace("\\", "/"), home.replace("\\", "\\\\")}
    homes = sorted(spellings, key=len, reverse=True) if len(home) > 2 else []
    suspects = [value for name, value in os.environ.items() if name.upper().endswith(_SECRET_NAMES)]
    secrets = [value for value in suspects if len(value) >= _SHORTEST_SECRET]

    def scrub(text: str) -> str:
        for folder in homes:
            if folder in text:
                text = re.sub(rf"(?<![\w.~-]){re.escape(folder)}(?![\w-]|\.\w)", "~", text)
        for secret in secrets:
            text = text.replace(secret, "<secret>")
        suspect = "hf_" in text or "gh" in text or "github_" in text or "sk-" in text or "@" in text
        return re.sub(_TOKEN, "<secret>", text) if suspect else text

    return scrub


def scrubbed(value: Any) -> Any:
    """A copy of a JSON value with every text in it scrubbed."""
    scrub = scrubber()
    seen: dict[str, str] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            item = str(item)  # a status or a severity becomes a plain string
            return seen.get(item) or seen.setdefault(item, scrub(item))
        if isinstance(item, dict):
            return {key: visit(part) for key, part in item.items()}
        return [visit(part) for part in item] if isinstance(item, list | tuple) else item

    return visit(value)
