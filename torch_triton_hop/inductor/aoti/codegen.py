"""Puts a launch into the source of a package."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.virtualized import V

from ...compat.workarounds.inductor import builds_twice
from ...description.launch import Launch
from ...runtime.launcher import call_site
from ...runtime.launcher.extension import read_with_headers
from ...runtime.launcher.packing import fill_slots
from ..debugging import profiled, provenance_comment
from . import binaries, launch_function
from .architectures import oldest_target


def write_launch(wrapper: Any, template: Launch, slots: Sequence[tuple[str, Any]]) -> None:
    """Adds the launch's binaries and function to the header of the outermost `wrapper`, and writes the call."""
    devices = {value.get_device() for role, value in slots if role == call_site.TENSOR}
    gpu = gpu_for(template, devices)
    if builds_twice(V.graph):
        raise binaries.cannot_package(template, "`triton.autotune_at_compile_time` is off", "Leave it at its default.")
    compiled = binaries.compile_binaries(symbolic_launch(fill_slots(template, [value for _, value in slots])), gpu)
    include_header(wrapper, devices.pop().type)
    by_name = {launch_function.binary_name(each): each for each in compiled}
    new = {name: each for name, each in by_name.items() if name not in wrapper.triton_hop_names}
    definitions = {name: launch_function.binary_definition(each) for name, each in new.items()}
    function = launch_function.launch_definition(template, [_type(*slot) for slot in slots], compiled)
    name = f"launch_{_digest(function)}"
    definitions[name] = f"__attribute__((noinline)) void {name}{function}"
    operands = [
        _address(value) if role == call_site.TENSOR else wrapper.codegen_sizevar(value) for role, value in slots
    ]
    maps = "nullptr"
    if template.descriptors:  # equal launches share their code, but on other tensors not their last tensor maps
        cache = f"maps_{_digest(repr((name, operands)))}"
        definitions[cache] = f"thread_local CachedMap {cache}[{len(template.descriptors) * len(compiled)}];"
        maps = f"triton_hop::{cache}"
    _define(wrapper, definitions)
    arguments = ["std::max(this->device_idx_, 0)", "stream", maps, *operands]
    call = profiled(f"triton_hop::{name}({', '.join(arguments)});", template, slots)
    V.graph.wrapper_code.writeline(call + provenance_comment(wrapper, [template]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def gpu_for(launch: Launch, devices: set[torch.device]) -> binaries.Gpu:
    """What to compile for, if `devices` holds one GPU. Raises UnsupportedModeError for anything else."""
    gpu = binaries.gpu_of(next(iter(devices))) if len(devices) == 1 else None
    if gpu is None:
        why = f"its tensors are on {' and '.join(sorted(map(str, devices)))}, and not on one NVIDIA GPU"
        raise binaries.cannot_package(launch, why, "Move them there, or save the exported program itself.")
    if config.aot_inductor.cross_target_platform == "windows":
        raise binaries.cannot_package(launch, "it is for Windows", "Build it for Linux.")
    target = oldest_target(gpu.target)
    return dataclasses.replace(gpu, target=target, is_other=target != gpu.target)


def has_header(wrapper: Any) -> bool:
    return hasattr(wrapper, "triton_hop_names")


def include_header(wrapper: Any, device_type: str) -> None:
    if not has_header(wrapper):
        wrapper.triton_hop_names = set()
        wrapper.header.writeline(f"#define TRITON_HOP_DEVICE_TYPE aoti_torch_device_type_{device_type}")
        wrapper.header.splice(read_with_headers(__package__, "package.h"))


def _define(wrapper: Any, definitions: dict[str, str]) -> None:
    for name, text in definitions.items():
        if name not in wrapper.triton_hop_names:
            wrapper.triton_hop_names.add(name)
            guard = f"TRITON_HOP_{name}"  # the graph that folds constants has a wrapper of its own, in the same file
            lines = [f"#ifndef {guard}", f"#define {guard}", "namespace { namespace triton_hop {", text, "}}", "#endif"]
            wrapper.header.splice("\n".join(lines))


def symbolic_launch(launch: Launch) -> Launch:
    """The launch with an expression for each tensor's address."""
    launch = launch.map(lambda value: _start(value) if isinstance(value, ir.IRNode) else value)
    addresses = {name: launch.operands[name] + offset for name, offset in launch.offsets.items()}
    return launch.with_operands(addresses)


def _start(tensor: ir.IRNode) -> sympy.Expr:
    return binaries.BUFFER_ADDRESS + tensor.get_layout().offset * tensor.get_dtype().itemsize


def _address(tensor: ir.IRNode) -> str:
    is_displaced = isinstance(tensor, ir.ReinterpretView) and tensor.get_layout().offset != 0
    return f"triton_hop::EagerAddress({tensor.codegen_reference() if is_displaced else tensor.get_name()})"


def _type(role: str, value: Any) -> str:
    if role == call_site.TENSOR or (isinstance(value, sympy.Expr) and value.is_integer):
        return "int64_t"
    return "double" if isinstance(value, sympy.Expr) else "bool"
