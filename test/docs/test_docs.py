"""Runs the programs in the manual, and checks its links, its signatures and its list of errors.

What a fenced block of a page means to this test:

- A `python` block that is followed by a `text` block is a program and its output. It runs in this process.
- A `python` block whose first line is `# name.py` is a file, which every program of its page can import or run.
- A `console` block holds `$ python ...` commands and their output. Each runs in a new process.

In an output, `...` stands for any text, and one of the plugin's errors reads `Name: message`. The programs and
commands under one heading form one test, and share a folder. A comment on the line above a block changes how it runs:

- `<!-- builds C++ -->` marks the test as `once`.
- `<!-- needs a GPU -->` gives it the mock driver where there is no GPU.
- `<!-- not run: why -->` skips the block. Any other `python` block must be a program or a file.
"""

import contextlib
import dataclasses
import inspect
import io
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import ROOT

import torch_triton_hop as tth
from torch_triton_hop import errors

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = [page for page in PAGES if page.name != "internals.md"]  # that page shows graphs, not programs
REFERENCE = ROOT / "docs/reference"

HEADING = re.compile(r"^#+ (?P<heading>[^\n]*)$", re.MULTILINE)
BLOCK = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$", re.MULTILINE | re.DOTALL
)
HEADING_OR_BLOCK = re.compile(f"{HEADING.pattern}|{BLOCK.pattern}", BLOCK.flags)


@dataclasses.dataclass(frozen=True)
class Block:
    heading: str
    note: str
    language: str
    text: str

    @property
    def file_name(self):
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named and named[1]

    @property
    def is_skipped(self):
        return self.note.startswith("not run: ")


def read_blocks(page):
    blocks, heading = [], ""
    for found in HEADING_OR_BLOCK.finditer(page.read_text()):
        if found["heading"]:
            heading = found["heading"]
        else:
            blocks.append(Block(heading, found["note"] or "", found["language"], found["text"]))
    return blocks


def find_runs(page):
    """Yields each program or block of commands that is run, with the program's output."""
    for block, following in itertools.pairwise([*read_blocks(page), None]):
        if block.is_skipped:
            continue
        if block.language == "console":
            yield block, None
        elif (
            block.language == "python"
            and following
            and (following.heading, following.language) == (block.heading, "text")
        ):
            yield block, following.text


def collect_sections():
    for page in MANUAL:
        for heading, group in itertools.groupby(find_runs(page), key=lambda run: run[0].heading):
            runs = list(group)
            marks = [pytest.mark.once] if any("builds C++" in block.note for block, _ in runs) else []
            yield pytest.param(page, runs, marks=marks, id=f"{page.stem}-{anchor_of(heading)}")


def anchor_of(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory, in a process without the plugin. What a program leaves behind is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tth.uninstall()
    torch._dynamo.reset()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield tmp_path
    tth.uninstall()
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def run_program(path):
    """Returns what it prints, and then the plugin's error if it ends in one."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except Exception as raised:
            error = getattr(raised, "inner_exception", raised)
            if not isinstance(error, tth.TritonHopError):
                raise
            print(f"{type(error).__name__}: {error}")
    return printed.getvalue()


def run_command(command):
    """The same for `NAME=value python ...`, in a new process."""
    words = shlex.split(command)
    start = words.index("python")
    variables = dict(word.split("=", 1) for word in words[:start])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    result = subprocess.run(
        [sys.executable, *words[start + 1 :]], env=environment | variables, capture_output=True, text=True
    )
    if result.returncode == 0:
        return result.stdout
    _, found, error = result.stderr.rpartition(f"\n{errors.__name__}.")
    assert found, result.stdout + result.stderr
    return result.stdout + error


def assert_output(printed, expected, folder):
    printed = printed.replace(f"{folder}/", "").strip()
    pattern = ".*".join(map(re.escape, expected.strip().split("...")))
    assert re.fullmatch(pattern, printed, re.DOTALL), f"The page has:\n{expected}\nThe program printed:\n{printed}"


@pytest.mark.parametrize(("page", "runs"), list(collect_sections()))
def test_programs_print_what_the_page_shows(page, runs, folder, request):
    for block in read_blocks(page):
        if block.file_name:
            (folder / block.file_name).write_text(block.text)
    for block, expected in runs:
        if "needs a GPU" in block.note:
            request.getfixturevalue("gpu")
        if block.language == "console":
            for entry in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                command, _, output = entry.partition("\n")
                assert_output(run_command(command), output, folder)
        else:
            path = folder / (block.file_name or "program.py")
            path.write_text(block.text)  # Triton reads a kernel's source from its file
            assert_output(run_program(path), expected, folder)


@pytest.mark.parametrize("page", MANUAL, ids=page_id)
def test_no_program_is_left_out_by_mistake(page):
    programs = {block for block, _ in find_runs(page)}
    for block in read_blocks(page):
        if block.language == "python":
            assert block in programs or block.file_name or block.is_skipped, block.text
            compile(block.text, page_id(page), "exec")


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in map(anchor_of, HEADING.findall(prose_of(target))))


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))  # `kernel[grid](x)` is no link
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def signature_of(function):
    """Without the annotations."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def test_reference_has_every_public_signature():
    public = {f"tth.{name}": getattr(tth, name) for name in tth.__all__}
    public |= {f"tth.testing.{name}": getattr(tth.testing, name) for name in tth.testing.__all__}
    entries = [f"`{name}{signature_of(each) if inspect.isfunction(each) else ''}`" for name, each in public.items()]
    text = (REFERENCE / "api.md").read_text()
    assert [entry for entry in entries if entry not in text] == []


def test_every_error_has_a_program_that_causes_it():
    page = REFERENCE / "errors.md"
    classes = {name for name, each in vars(errors).items() if isinstance(each, type) and issubclass(each, Exception)}
    bases = {"TritonHopError", "ArtifactError"}  # only their subclasses are raised
    blocks = read_blocks(page)
    shown = {block.heading for block in blocks if re.search(rf"^{block.heading}: ", block.text, re.MULTILINE)}
    was_run = {block.heading for block, _ in find_runs(page)}
    assert shown & was_run == classes - bases - {"DriverError", "WorkerError"}
    assert {block.heading for block in blocks if block.is_skipped} == {"DriverError", "WorkerError"}
