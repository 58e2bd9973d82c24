"""Checks what turns kernels and graphs into running code, by using it."""

import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...compat import private
from .findings import Finding, described, fault, ok

_CPP_PROGRAM = "#include <omp.h>\n#include <optional>\nint threads() { return *std::optional(omp_get_max_threads()); }"


def check_c_compiler() -> Iterator[Finding]:
    from ...caches.binaries import in_scratch_folder
    from ...runtime.launcher.extension import build_module

    try:
        with in_scratch_folder():  # a launcher from the cache would hide a broken compiler
            build_module("launcher")
    except Exception as error:
        yield _why_no_launcher(error)
    else:
        yield ok("It builds the launcher, with Python's headers.")


def _why_no_launcher(error: Exception) -> Finding:
    if not (header := Path(sysconfig.get_paths()["include"], "Python.h")).exists():
        remedy = "Install Python's headers: the package python3-dev or python3-devel."
        return fault(f"The launcher cannot be built without {header}.", remedy)
    cause = described(error)
    if isinstance(error, subprocess.CalledProcessError):
        cause = f"`{error.cmd[0]}` ended with status {error.returncode}."
    remedy = "Install gcc or clang, or set CC to a C compiler that works."
    return fault(f"The launcher cannot be built: {cause}", remedy)


def check_cpp_compiler() -> Iterator[Finding]:

    remedy = "Install g++, or set CXX to a compiler with C++17 and OpenMP. CPU graphs and packages need it."
    try:
        compiler = private.get_cpp_compiler()
    except private.InvalidCxxCompiler as error:
        yield fault(str(error), remedy)
        return
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "probe.cpp"), Path(folder, "probe.o")
        source.write_text(_CPP_PROGRAM)
        command = [*shlex.split(compiler), "-std=c++17", "-fopenmp", "-c", str(source), "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        is_built = result.returncode == 0 and output.exists()
    if is_built:
        yield ok(f"`{compiler}` compiles C++17 with OpenMP, for Inductor.")
    else:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), "it makes no object file")
        yield fault(f"`{compiler}` cannot compile C++17 with OpenMP: {cause}", remedy)


def check_interpreter() -> Iterator[Finding]:
    remedy = "Run `pip install --force-reinstall numpy`. Launches on CPU tensors need it."
    try:
        import numpy

        from .sample import interpreter_is_right

        is_right = interpreter_is_right()
    except Exception as error:
        yield fault(f"Triton's interpreter fails: {described(error)}", remedy)
        return
    if is_right:
        yield ok(f"It runs a kernel on the CPU, with NumPy {numpy.__version__}.")
    else:
        yield fault(f"Triton's interpreter gives a wrong result with NumPy {numpy.__version__}.", remedy)
