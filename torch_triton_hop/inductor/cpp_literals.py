"""Text and bytes as C++ literals."""

_PLAIN = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789 ,.:_[]`")
_SPELLINGS = [chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in range(256)]

COMPARISON_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def string_literal(data: str | bytes) -> str:
    """A C++ string literal with all but the plainest characters in octal.

    The C++ may itself be inside a Python string, so nothing that ends or escapes either may appear.
    """
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return f'"{"".join(map(_SPELLINGS.__getitem__, raw))}"'
