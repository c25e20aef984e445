"""The one error that bad input raises, and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message is one sentence: the file or flag, the cause and the mend."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A clause that offers the known names most like `name`, or an empty string."""
    close = difflib.get_close_matches(name.lower(), list(known), n=3, cutoff=0.5)
    return f" (nearest: {', '.join(close)})" if close else ""


def flag(setting: str) -> str:
    """A setting's name on the command line."""
    return "--" + setting.replace("_", "-")
