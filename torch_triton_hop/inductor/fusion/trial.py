"""Tries a fusion while the graph is compiled, at its example sizes. What fails here keeps Inductor's own kernel.

Generated code checks each specialization again when it first meets it. A package cannot, so all is checked here.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from triton.runtime.jit import JITFunction

from ...analysis.accesses import target_for
from ...analysis.symbolic import launch_accesses, specialization_of
from ...description.configs import compiles, under_each_config
from ...description.fusion import ZERO, Fusion, Rule
from ...description.launch import Launch
from ...description.parameters import Operand, Pointer, Scalar, dtype_name
from ...parallel.compiler import compile_ahead
from ...runtime.fusion import kernels
from ...runtime.fusion.verdict import Binaries, check_fills, check_source, never_raising
from ..aoti import binaries
from ..aoti.codegen import gpu_for, symbolic_launch
from ..launch_ir import TritonLaunch, computed_constexprs


class Trial:
    """A launch of Inductor's IR, with a fusion that it may get."""

    def __init__(self, node: TritonLaunch) -> None:
        self._launch, self.fusion, self.added = node.launch, node.fusion, node.added
        self._devices, self._device = node.devices, node.get_device()

    def with_rules(self, launch: Launch, rules: Sequence[Rule], added: Mapping[str, Any]) -> "Trial":
        trial = copy.copy(self)
        trial._launch, trial.added = launch, {**added, ZERO: 0}
        rules = (*self.fusion.rules, *rules)
        used = (name for rule in rules for name in kernels.read_by(rule))
        trial.fusion = Fusion(rules, {name: _kind(trial.added[name]) for name in used})
        return trial

    def with_overlap(self) -> "Trial":
        trial = copy.copy(self)
        trial.fusion = dataclasses.replace(self.fusion, overlaps=True)
        return trial

    @never_raising
    def refusal(self) -> str | None:
        if not isinstance(self._launch.description.kernel.resolve(), JITFunction):
            return "TRITON_INTERPRET is set"
        if computed_constexprs(self._launch):
            return "a constexpr comes from a tensor"
        if V.graph.aot_mode:
            return self._refusal_in_package()
        with self._on_device():
            example, target = next(self._examples()), target_for(self._device)
            return check_source(example, self.fusion, target) or check_fills(example, self.fusion, target)

    def compile_ahead(self) -> None:
        """Has a worker build the binary, unless that depends on which config will win."""
        is_known = self._launch.description.tuning is None and not V.graph.aot_mode
        if self.fusion and is_known and self._device.type == "cuda":
            with self._on_device():
                launches = kernels.fused_launches(next(self._examples()), self.fusion)
                compile_ahead(specialization_of(each, target_for(self._device)) for each in launches)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    def _examples(self) -> Iterator[Launch]:
        """The launch in numbers, under each config with which the plain kernel compiles."""
        added = {name: _example(value) for name, value in self.added.items()}
        is_plain, target = self._launch.description.tuning is None, target_for(self._device)
        for launch in under_each_config(self._launch.map(_example)):
            if is_plain or compiles(functools.partial(launch_accesses, launch, target)):
                yield launch.with_operands(added)

    def _refusal_in_package(self) -> str | None:
        """Nothing can be timed, so a doubt about the binary for the example's sizes decides."""
        gpu = gpu_for(self._launch, self._devices)
        launch = symbolic_launch(self._launch.with_operands(self.added))
        samples = binaries.distinct_samples(kernels.wrapped(launch, self.fusion), gpu)
        for sample in (dataclasses.replace(launch, operands=each.operands, offsets={}) for each in samples):
            if reason := check_source(sample, self.fusion, gpu.target):
                return reason
            if reason := Binaries.of(sample, self.fusion, gpu.target).why_unfit(gpu.shared_bytes):
                return reason
        example = next(self._examples())
        if reason := check_fills(example, self.fusion, gpu.target):
            return reason
        return Binaries.of(example, self.fusion, gpu.target).why_doubtful(example, self.fusion, gpu.shared_bytes)


def _kind(value: Any) -> Operand:
    return Pointer(dtype_name(value.get_dtype())) if isinstance(value, ir.IRNode) else Scalar()


def _example(value: Any) -> Any:
    """A plain number, and for a tensor the low bits of its address. It adds no guard."""
    if isinstance(value, ir.IRNode):
        return binaries.example_value(value.get_layout().offset) * value.get_dtype().itemsize % 16
    return binaries.example_value(value)
