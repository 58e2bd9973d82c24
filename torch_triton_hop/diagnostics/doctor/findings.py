"""The result of a check."""

from typing import NamedTuple

OK, NOTE, FAULT = "ok", "note", "FAULT"


class Finding(NamedTuple):
    status: str
    text: str
    remedy: str | None = None


def ok(text: str) -> Finding:
    return Finding(OK, text)


def note(text: str) -> Finding:
    return Finding(NOTE, text)


def fault(text: str, remedy: str) -> Finding:
    return Finding(FAULT, text, remedy)


def fault_from(error: Exception) -> Finding:
    """The fault for an error of ours, whose text has a remedy."""
    cause, _, remedy = str(error).rpartition("Remedy: ")
    return fault(cause.strip(), remedy)


def described(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
