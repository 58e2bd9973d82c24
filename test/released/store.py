"""Stores one file of each format in FOLDER, with the plugin that is on the path: `python store.py FOLDER`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import batched_model
import torch
from released_model import Model, gain_kernel

import torch_triton_hop as tth


def without_paths(program):
    here = f"{Path(__file__).absolute().parent}/"
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.args = tuple(each.replace(here, "") if isinstance(each, str) else each for each in node.args)
    return program


def main(folder, caches):
    os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
    os.environ["TORCH_COMPILE_STICKY_CACHE"] = "compile"
    tth.install()
    program = torch.export.export(Model(), (torch.ones(16),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    folder.mkdir()
    torch.export.save(program, folder / "program.pt2")
    torch.export.save(program.run_decompositions(), folder / "decomposed.pt2")
    batched = torch.export.export(batched_model.Model(), (torch.ones(3, 8),), strict=True)
    torch.export.save(without_paths(batched.run_decompositions()), folder / "batched.pt2")
    tth.sticky_cache("sticky", folder)(Model.forward)(Model(), torch.ones(16))

    entry = min(Path(caches, "inductor/triton_hop/analyses").iterdir())
    shutil.copytree(entry.parent, folder / "triton_hop/analyses", ignore=lambda _, names: set(names) - {entry.name})
    (binary,) = tth.precompile([(gain_kernel, (torch.float32,))], workers=1, target="sm_90")
    files = {name: Path(path).read_bytes().hex() for name, path in binary.metadata_group.items()}
    (folder / "binary.json").write_text(json.dumps(files, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        main(Path(sys.argv[1]).absolute(), caches)
