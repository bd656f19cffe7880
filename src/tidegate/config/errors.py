"""The one error that a bad flag or file raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """Its message is complete: where the mistake is, and what to do. It never quotes a secret."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The nearest valid spelling as a sentence to append, if one is near."""
    nearest = get_close_matches(typed.lower(), list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""
