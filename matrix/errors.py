"""The error for what the user can put right."""

from probes.wording import suggestion as suggestion


class UsageError(ValueError):
    """Bad usage or unreadable input. The message is all that the user needs: it exits with 2."""
