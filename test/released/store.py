"""Stores the files of a release, with the plugin that is on the path: `python store.py RELEASE NEW_FOLDER`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import batched_model
import decorated_model
import pooled_model
import torch
from released_model import Model, gain_kernel

import torch_triton_hop as tth


def save_without_paths(program, file, save=torch.export.save):
    here = f"{Path(__file__).absolute().parent}/"
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.args = tuple(each.replace(here, "") if isinstance(each, str) else each for each in node.args)
    save(program, file)


def store_first_release(folder, caches):
    program = torch.export.export(Model(), (torch.ones(16),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, folder / "program.pt2")
    torch.export.save(program.run_decompositions(), folder / "decomposed.pt2")
    tth.sticky_cache("sticky", folder)(Model.forward)(Model(), torch.ones(16))

    entry = min(Path(caches, "inductor/triton_hop/analyses").iterdir())
    shutil.copytree(entry.parent, folder / "triton_hop/analyses", ignore=lambda _, names: set(names) - {entry.name})
    (binary,) = tth.precompile([(gain_kernel, (torch.float32,))], workers=1, target="sm_90")
    files = {name: Path(path).read_bytes().hex() for name, path in binary.metadata_group.items()}
    (folder / "binary.json").write_text(json.dumps(files, indent=1))
    tth.sticky_cache("decorated", folder)(decorated_model.Model.forward)(decorated_model.Model(), torch.ones(1))


def store_later_additions(folder, caches):
    batched = torch.export.export(batched_model.Model(), (torch.ones(3, 8),), strict=True)
    torch.export.save(batched.run_decompositions(), folder / "batched.pt2")
    sizes = [None, None, {0: torch.export.Dim.AUTO}]
    pooled = torch.export.export(pooled_model.Model(), pooled_model.examples(), dynamic_shapes=sizes)
    torch.export.save(pooled.run_decompositions(), folder / "pooled.pt2")
    tth.sticky_cache("sticky", folder)(pooled_model.view_and_setting)(torch.ones(8))

    options = {"trace.enabled": True, "trace.debug_dir": f"{caches}/debug"}
    torch.compile(batched_model.shifted, fullgraph=True, options=options)(torch.ones(8))
    (script,) = (each.read_text() for each in Path(caches, "debug").rglob("fx_graph_runnable.py"))
    ours = script[script.index("import torch_triton_hop\n") : script.index("\nmod = Repro()")]
    (folder / "repro.txt").write_text(ours.replace(f"{Path(__file__).absolute().parent}/", ""))


if __name__ == "__main__":
    release, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    with tempfile.TemporaryDirectory() as caches, mock.patch("torch.export.save", save_without_paths):
        os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
        os.environ["TORCH_COMPILE_STICKY_CACHE"] = "compile"
        tth.install()
        folder.mkdir()
        {"0b7b100": store_first_release, "after_0b7b100": store_later_additions}[release](folder, caches)
