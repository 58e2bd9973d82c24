"""Runs the checks, and prints each finding as it comes."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from . import compilers, gpu, installation, settings
from .findings import FAULT, Finding, described, fault, note

Check = Callable[[], Iterable[Finding]]

# These need neither torch nor Triton in this process.
BASICS: dict[str, Check] = {
    "Python": installation.check_python,
    "torch": installation.check_torch,
    "Triton": installation.check_triton,
}
CHECKS: dict[str, Check] = {
    "variables": settings.check_variables,
    "folders": settings.check_folders,
    "hooks": installation.check_hooks,
    "backend": installation.check_entry_point,
    "C compiler": compilers.check_c_compiler,
    "C++ compiler": compilers.check_cpp_compiler,
    "interpreter": compilers.check_interpreter,
    "GPU": gpu.check_gpu,
}


def run_doctor() -> bool:
    """Returns whether there is no fault."""
    findings = _run(BASICS)
    if any(isinstance(each, installation.CannotImport) for each in findings):
        _print("others", note(f"Not checked without torch and Triton: {', '.join(CHECKS)}."))
    else:
        findings += _run(CHECKS)
    faults = sum(each.status == FAULT for each in findings)
    print(f"\n{faults or 'No'} fault{'' if faults == 1 else 's'} found.")
    return not faults


def _run(checks: Mapping[str, Check]) -> list[Finding]:
    findings = []
    for subject, check in checks.items():
        for finding in _surviving(check):
            _print(subject, finding)
            findings.append(finding)
    return findings


def _surviving(check: Check) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:
        remedy = "Fix the other faults first. If there are none, install torch and Triton again."
        yield fault(f"The check failed with {described(error)}", remedy)


def _print(subject: str, finding: Finding) -> None:
    print(f"{finding.status:7}{subject:14}{finding.text}", flush=True)
    if finding.remedy is not None:
        print(f"{'':21}Remedy: {finding.remedy}", flush=True)
