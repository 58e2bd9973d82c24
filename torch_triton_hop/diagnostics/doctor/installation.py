"""Checks the versions of Python, torch and Triton, and what the plugin needs of them."""

import importlib.metadata
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Iterator

from ...compat import private
from ...compat.features import missing_error
from ...compat.versions import SUPPORTED, Version, format_version, parse_version
from ...errors import MissingHookError
from .findings import FAULT, Finding, fault, fault_from, note, ok

OLDEST_PYTHON = (3, 10)


class CannotImport(Finding):
    """A fault that leaves nothing else to check."""


def check_python() -> Iterator[Finding]:
    found = f"{platform.python_version()} on {platform.system()}, at {sys.executable}"
    if sys.version_info < OLDEST_PYTHON or platform.system() != "Linux":
        yield fault(f"{found}, is not supported.", f"Use Python {format_version(OLDEST_PYTHON)} or later, on Linux.")
    else:
        yield ok(found)


def check_torch() -> Iterator[Finding]:
    yield _check_library("torch", None)


def check_triton() -> Iterator[Finding]:
    yield _check_library("triton", _triton_of_torch())


def _check_library(name: str, wanted: Version | None) -> Finding:
    """Checks a library's version. It is imported in another process, because a broken one can crash this one."""
    oldest, newest = SUPPORTED[name]
    requirement = (
        f"{name}=={format_version(wanted)}.*"
        if wanted
        else f"{name}>={format_version(oldest)},<{newest[0]}.{newest[1] + 1}"
    )
    remedy = f"Run `pip install '{requirement}'`."
    code = f"import {name}; print(); print({name}.__version__)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
    if result.returncode:
        remedy = f"If that names no setting of yours, run `pip install --force-reinstall '{requirement}'`."
        return CannotImport(FAULT, f"`import {name}` fails: {_failure(result)}", remedy)
    version = result.stdout.splitlines()[-1]
    if not oldest <= parse_version(version) <= newest:
        return fault(f"{version} is not supported; {format_version(oldest)} to {format_version(newest)} are.", remedy)
    if wanted and parse_version(version) != wanted:
        return fault(f"{version} is not the {format_version(wanted)} that this torch ships with.", remedy)
    return ok(f"{version}, which this torch ships with" if wanted else version)


def _failure(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode < 0:
        return f"the process was killed ({signal.strsignal(-result.returncode)})"
    error = re.split(r"^Traceback .*\n(?: .*\n)*", result.stderr, flags=re.MULTILINE)[-1]
    return " ".join(error.strip().splitlines()[:2]) or f"the process ended with status {result.returncode}"


def _triton_of_torch() -> Version | None:
    """The version of Triton that torch requires. None for a CPU build, which requires none."""
    try:
        requirements = importlib.metadata.requires("torch") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    pins = (re.match(r"[\w-]*triton[\w-]* *\(?[=~]=([\d.]+)", each) for each in requirements)
    return next((parse_version(pin[1]) for pin in pins if pin), None)


def check_hooks() -> Iterator[Finding]:
    from ...compat.hooks import check_features, require
    from ...plugin import install

    try:
        for feature in (turned_off := check_features()):
            yield fault_from(missing_error(feature.missing, feature.name))
        from ...compat.recompile import HOOKS

        require(HOOKS)
        require(private.NAMES.values(), "the names in compat/private.py")
    except MissingHookError as error:
        yield fault_from(error)
        return
    with install():
        yield ok("The other patches apply." if turned_off else "All are there, and the patches apply.")


def check_entry_point() -> Iterator[Finding]:
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name="triton_hop"):
        yield ok('`torch.compile(backend="triton_hop")` is registered.')
    else:
        yield note('`backend="triton_hop"` is not registered; `pip install` does that. `install()` works without it.')
