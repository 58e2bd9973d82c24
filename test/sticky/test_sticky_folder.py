"""A sticky cache's folder is shared with other programs, versions and releases."""

import json
import os
import sys
import time

import pytest
import torch
from support import load_source

from torch_triton_hop import errors
from torch_triton_hop.__main__ import main

pytestmark = pytest.mark.usefixtures("plugin")


X = torch.ones(4)
OTHERS = {
    "manifest": {"manifest.json": '{"shards": ["weights-0.safetensors"]}'},
    "no_json": {"manifest.json": "shards: 2"},
    "version": {
        "manifest.json": json.dumps({"format": "torch_triton_hop.sticky_cache", "version": 2}),
        f"{'a' * 64}.pt2": "theirs",
    },
    "lock": {"lock": "held by 4711"},
    "loose_files": {"unfinished": "a draft", f"{'b' * 64}.pt2": "weights"},
}


def release(factor, folder):
    return load_source(f"def forward(x):\n    return x * {factor}\n", folder).forward


@pytest.fixture
def command(sticky, monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["torch_triton_hop", "sticky", str(sticky.directory), *arguments])
        assert main() == status
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("files", OTHERS.values(), ids=OTHERS)
def test_building_and_pruning_leave_the_files_of_others(sticky, command, tmp_path, files):
    sticky.folder.mkdir()
    for name, text in files.items():
        (sticky.folder / name).write_text(text)
    for mode in "compile", "compile", "runtime":
        assert torch.equal(sticky.wrap(release(2, tmp_path), mode)(X), X * 2)
    assert [line[0] for line in command("--remove-older-than", "0")].count("removed") == 1
    assert {name: (sticky.folder / name).read_text() for name in files} == files
    assert {path.name for path in sticky.folder.rglob("*.pt2")} <= files.keys()


def test_releases_share_a_folder_until_one_is_pruned(sticky, command, tmp_path):
    old, new = release(2, tmp_path), release(3, tmp_path)
    sticky.wrap(old, "compile")(X)
    os.utime(next(sticky.folder.glob("*.pt2")), (time.time() - 3 * 86400,) * 2)
    sticky.wrap(new, "compile")(X)
    assert [sticky.wrap(each, "runtime")(X)[0] for each in (old, new)] == [2, 3]

    assert [line[0] for line in command()] == ["kept", "kept"]
    listed = command("--remove-older-than", "2")
    assert [line[0] for line in listed] == ["kept", "removed"]
    assert sticky.wrap(new)(X)[0] == 3
    with pytest.raises(errors.StaleArtifactError):
        sticky.wrap(old)(X)

    command("--remove", listed[0][1], "unknown", status=1)
    assert len(sticky.variants()) == 1
    command("--remove", listed[0][1])
    assert not list(sticky.folder.glob("*.pt2"))
