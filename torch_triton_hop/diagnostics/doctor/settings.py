"""Checks the environment variables, and the folders that they choose."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import StickyModeError
from .findings import Finding, fault, fault_from, note, ok

_OFF = ("", "0", "false", "no", "off")


def check_variables() -> Iterator[Finding]:
    yield from list(_odd_variables()) or [ok("No bad values.")]


def _odd_variables() -> Iterator[Finding]:
    if (threads := os.environ.get("TORCHINDUCTOR_COMPILE_THREADS")) is not None and not _is_count(threads):
        yield fault(f"TORCHINDUCTOR_COMPILE_THREADS is {threads!r}.", "Set it to 1 or more, or unset it.")
    from triton import knobs

    from ...runtime.write_check import CHECK_VARIABLE, ON, is_checking
    from ...sticky.api import MODE_VARIABLE, parse_mode

    if is_checking():
        yield note(f"{CHECK_VARIABLE} is on, so each launch is slow.")
    elif (value := os.environ.get(CHECK_VARIABLE, "")).strip().lower() not in _OFF:
        yield fault(f"{CHECK_VARIABLE} is {value!r}, which counts as off.", f"Set it to one of {', '.join(ON)}, or 0.")
    try:
        parse_mode(os.environ.get(MODE_VARIABLE, ""))
    except StickyModeError as error:
        yield fault_from(error)
    if knobs.runtime.interpret:
        yield note("TRITON_INTERPRET is on, so eager launches are interpreted and none takes the C launcher.")


def _is_count(text: str) -> bool:
    return text.strip().isdecimal() and int(text) > 0


def check_folders() -> Iterator[Finding]:
    from triton import knobs

    from ...sticky.manifest import default_directory

    yield _check_folder("Triton's cache", Path(knobs.cache.dir), "TRITON_CACHE_DIR", holds_code=True)
    inductors = _inductors_folder()
    yield _check_folder("Inductor's cache", inductors, "TORCHINDUCTOR_CACHE_DIR", holds_code=True)
    yield _check_folder("The plugin's cache", inductors / "triton_hop", "TORCHINDUCTOR_CACHE_DIR")
    yield _check_folder("The default for sticky caches", default_directory(), "XDG_CACHE_HOME")


def _inductors_folder() -> Path:
    """Inductor's cache folder, even a bad one, for which Inductor raises because it cannot make it."""
    from ...caches.settings import cache_folder

    try:
        return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or cache_folder())
    except OSError as error:
        return Path(error.filename)


def _check_folder(role: str, folder: Path, variable: str, holds_code: bool = False) -> Finding:
    """Writes a file in it, or in the folder in which it would be made."""
    folder = folder.absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    remedy = f"Fix that, or set {variable} to another folder."
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        return fault(f"{role}, {folder}, cannot be written: {nearest}: {error.strerror}.", remedy)
    if holds_code and os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        return fault(f"{role}, {folder}, is mounted noexec, so no library can be loaded from it.", remedy)
    return ok(f"{role}, {folder}, {'is writable' if nearest == folder else 'can be made'}.")
