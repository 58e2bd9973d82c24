"""The private names of torch and Triton that the plugin uses. `install()` checks them before it changes anything."""

import importlib
import pkgutil
from collections.abc import Iterable

from ..errors import MissingHookError, explained

# By module. A test keeps this in step with the package's imports.
REQUIRED = {
}


def require(targets: Iterable[str] = ()) -> None:
    """Raises MissingHookError unless everything in REQUIRED and in `targets` ("module:name") exists."""
    listed = (f"{module}:{name}" for module, names in REQUIRED.items() for name in names.split())
    if missing := [target for target in dict.fromkeys((*listed, *targets)) if not _exists(target)]:
        names = ", ".join(target.replace(":", ".") for target in missing)
        cause = f"torch_triton_hop needs {names}, which torch {_version('torch')} with Triton {_version('triton')} lacks."
        raise MissingHookError(explained(cause, "Use torch 2.11 to 2.16, with the Triton that it ships with."))


def _exists(target: str) -> bool:
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return False
    return True


def _version(package: str) -> str:
    try:
        return str(importlib.import_module(package).__version__)
    except ImportError:
        return "(not installed)"
