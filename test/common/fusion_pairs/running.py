"""Compiles a program with fusion off and on, and compares the bits. The plugin must be installed."""

import contextlib
import dataclasses
import math
import re
import tempfile
import traceback
from unittest import mock

import torch
import torch._inductor.config
import triton
from fusing import plugin_log
from support import load_source

from torch_triton_hop.runtime.fusion import choice

from . import cpp_builds, programs
from .inputs import Maker

FAILURES = ("wrong", "error", "crash")

_FUSION_OFF = {"epilogue_fusion": False, "prologue_fusion": False}
_SETTINGS = {
    "compile_threads": 1,
    "fx_graph_cache": False,  # no graph comes twice, and a planted fault must not be kept
    # Or each compilation would time Inductor's own reductions, and might order their sums anew. `deterministic` would
    # not do: Dynamo resets it after each frame, and in torch 2.16 it also turns FMAs off.
    "test_configs.force_filter_reduction_configs": True,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,  # one binary for each of Inductor's kernels
    "triton.unique_kernel_names": False,  # so that both compilations share those
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass
class Outcome:
    seed: int
    kind: str  # "fused", "unfused", one of FAILURES, or "invalid" if it raises with fusion off too
    detail: str = ""
    source: str = ""


class InvalidProgramError(Exception):
    pass


def judge_pairs(pairs, device):
    """Runs the pairs together, and narrows each failure down to one pair if it can."""
    source = programs.source_of(pairs)
    try:
        differences, messages = compare(source, device)
    except Exception as error:
        kind, cause = ("invalid", error.__cause__) if isinstance(error, InvalidProgramError) else ("error", error)
        whole = Outcome(pairs[0].seed, kind, "".join(traceback.format_exception(cause, limit=-4, chain=False)), source)
        return [whole] if len(pairs) == 1 or "CUDA error" in whole.detail else _judge_halves(pairs, device, whole)
    outcomes = []
    for pair in pairs:
        if pair.seed not in differences:
            outcomes.append(_verdict(pair, messages))
        elif len(pairs) > 1 and (alone := judge_pairs([pair], device)[0]).kind in FAILURES:
            outcomes.append(alone)
        else:
            detail = "\n".join([differences[pair.seed], *_messages_on(pair, messages)])
            outcomes.append(Outcome(pair.seed, "wrong", detail, source))
    return outcomes


def _judge_halves(pairs, device, whole):
    middle = len(pairs) // 2
    outcomes = judge_pairs(pairs[:middle], device) + judge_pairs(pairs[middle:], device)
    return outcomes if any(each.kind == whole.kind for each in outcomes) else [whole, *outcomes[1:]]


def _messages_on(pair, messages):
    return [each for each in messages if re.search(rf"\b{pair.kernel.name}\b", each)]


def _verdict(pair, messages):
    own = _messages_on(pair, messages)
    if any(each.startswith("Fused") for each in own):
        return Outcome(pair.seed, "fused", source=programs.source_of([pair]))
    return Outcome(pair.seed, "unfused", own[-1] if own else "No verdict in the log", programs.source_of([pair]))


def compare(source, device):
    """Returns how the results differ, by the pair's seed, and the plugin's verdicts."""
    with tempfile.TemporaryDirectory() as folder, _environment(device):
        module = load_source(source, folder)
        try:
            with torch._inductor.config.patch(_FUSION_OFF):
                expected = _observe(module.PAIRS, device)
        except Exception as error:
            raise InvalidProgramError from error
        with plugin_log() as records:
            actual = _observe(module.PAIRS, device)
    differences = {
        seed: f"{what}: {text}"
        for (seed, what), tensor in expected.items()
        if (text := difference(actual[seed, what], tensor))
    }
    messages = dict.fromkeys(record.getMessage() for record in records)
    return differences, [each for each in messages if each.startswith(("Fused", "Not fused"))]


@contextlib.contextmanager
def _environment(device):
    if device == "cuda":  # for descriptors that a kernel makes
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    with (
        torch._inductor.config.patch(_SETTINGS),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(choice, "_TOLERANCE", math.inf),  # jobs share the GPU, so its clock must not decide
        cpp_builds.merged(),
    ):
        yield


def _observe(pairs, device):
    """Every result, gradient and input of each pair, at each of its sizes."""
    seeds, functions, makers, sizes = zip(*pairs, strict=True)

    def program(inputs):
        return [function(*own) for function, own in zip(functions, inputs, strict=True)]

    torch._dynamo.reset_code_caches()
    compiled, seen = torch.compile(program, fullgraph=True, dynamic=len(sizes[0]) > 1), {}
    for turn in zip(*sizes, strict=True):
        inputs = [make(Maker(seed, device), *size) for seed, make, size in zip(seeds, makers, turn, strict=True)]
        results = compiled(inputs)
        _run_backward(seeds, results, device)
        for seed, size, own_inputs, own_results in zip(seeds, turn, inputs, results, strict=True):
            gradients = [each.grad for each in own_inputs if each.grad is not None]
            for kind, tensors in ("input", own_inputs), ("gradient", gradients), ("result", own_results):
                seen |= {(seed, f"{kind} {number} at {size}"): each for number, each in enumerate(tensors)}
    return seen


def _run_backward(seeds, results, device):
    roots = [(seed, each) for seed, own in zip(seeds, results, strict=True) for each in own if each.requires_grad]
    if roots:
        gradients = [Maker(seed + 1, device)(each.shape, each.dtype) for seed, each in roots]
        torch.autograd.backward([each for _, each in roots], gradients)


def difference(actual, expected):
    """How two tensors differ, or None. Any NaN equals any other."""
    layouts = [(each.dtype, each.shape, each.stride()) for each in (actual, expected)]
    if layouts[0] != layouts[1]:
        return "{} fused, and {} unfused".format(*layouts)
    actual, expected, bits = actual.detach().cpu(), expected.detach().cpu(), _BITS[actual.element_size()]
    wrong = (actual.view(bits) != expected.view(bits)) & ~(actual.double().isnan() & expected.double().isnan())
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    values = f"{actual[at].item()!r} fused, and {expected[at].item()!r} unfused"
    return f"{int(wrong.sum())} of {wrong.numel()} elements differ; {list(at)} is {values}"
