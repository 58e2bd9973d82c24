"""Generated kernels: what the interpreter sees one write, the analysis must have predicted."""

import itertools

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from support import load_source

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses, op_effects, points_to
from torch_triton_hop.description.launch import Call
from torch_triton_hop.runtime.interpreter.execute import interpret

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

TENSORS, POINTERS, FLAGS = "abcde", "pqr", 3

PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def crossed(x, y):
    return y, x

@triton.jit
def either(flag, x, y):
    if flag > 0:
        return x
    return y

@triton.jit
def second(pair):
    return pair[1]

@triton.jit
def copy(source, destination):
    tl.store(destination, tl.load(source) + 1)

@triton.jit
def rotated(x, y, z, times):
    for _ in range(times):
        x, y, z = y, z, x
    return x, y

@triton.jit
def at(address, offset):
    return (offset + address).to(tl.pointer_type(tl.int64))

@triton.jit
def kernel(a, b, c, d, e, flags, slot):
    p, q, r = a, b, c
"""

WRITES = [
    "tl.store({x}, tl.load({y}) + 1)",
    "tl.store({x} + tl.arange(0, 2), tl.sum(tl.load({y} + tl.arange(0, 2))) + 1)",
    "tl.store({x} + tl.load({y}) % 2, tl.load({z}) + 1)",
    "tl.store(tl.where(tl.arange(0, 2) == {flag}, {x}, {y}), 5)",
    "tl.atomic_add({x}, 1)",
    "tl.atomic_xchg({x}, 7)",
    "copy({x}, {y})",
    "tl.make_tensor_descriptor({x}, [2], [1], [2]).store([0], tl.full([2], 9, tl.int64))",
]
MOVES = [
    "{p} = {x}",
    "{p}, {q} = {q}, {p}",
    "{p}, {q} = crossed({x}, {y})",
    "{p}, {q} = rotated({x}, {y}, {z}, {flag} + 1)",
    "{p} = either({flag}, {x}, {y})",
    "{p} = second(({x}, {y}))",
    "{p} = tl.where({flag} > 0, {x}, {y})",
    "{p} = {x} if {flag} > 0 else {y}",
    "{p} = {x}.to(tl.int64).to(tl.pointer_type(tl.int64))",
    "{p} = at({x}.to(tl.int64), tl.load({y}) * 0)",
    "{p} = {x} + ({y}.to(tl.int64) - {x}.to(tl.int64)) // 8",
    "{p} = tl.maximum({x}.to(tl.int64), {y}.to(tl.int64)).to(tl.pointer_type(tl.int64))",
    "tl.store(slot, {x}.to(tl.int64)); {p} = tl.load(slot).to(tl.pointer_type(tl.int64))",
]

flag = st.integers(0, FLAGS - 1).map("tl.load(flags + {})".format)
operand = st.sampled_from(POINTERS * 3 + TENSORS)


@st.composite
def statements(draw, depth, may_return):
    lines = []
    for _ in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from(["move", "move", "write"] + ["if", "for", "while"] * (depth > 0)))
        if kind in ("move", "write"):
            p, q, _ = draw(st.permutations(POINTERS))
            names = {"p": p, "q": q, "x": draw(operand), "y": draw(operand), "z": draw(operand), "flag": draw(flag)}
            lines.append(draw(st.sampled_from(MOVES if kind == "move" else WRITES)).format(**names))
            continue
        body = ["    " + line for line in draw(statements(depth - 1, may_return and kind == "if"))]
        if kind == "for":
            lines += [f"for i{depth} in range({draw(flag)} * 3):", *body]
        elif kind == "while":
            lines += [f"n{depth} = {draw(flag)} * 2", f"while n{depth} > 0:", f"    n{depth} -= 1", *body]
        else:
            lines += [f"if {draw(flag)} > 0:", *body, *["    return"] * (may_return and draw(st.booleans()))]
            if draw(st.booleans()):
                lines += ["else:", *("    " + line for line in draw(statements(depth - 1, may_return)))]
    return lines


def check_kernel(lines, folder):
    source = PRELUDE + "".join(f"    {line}\n" for line in [*lines, "tl.store(p + 1, -1)"])
    kernel = load_source(source, folder).kernel
    analysis = tth.analyze(kernel, *[torch.int64] * 5, torch.int32, torch.int64)
    assert analysis.unknown_writes <= ("tl.load(slot)" in source or "tl.maximum" in source)
    # An unknown write can only reach what the kernel gave away itself.
    escaped = {name for name in TENSORS for reason in analysis.reasons if f"`{name}` may be stored as an" in reason}
    predicted = analysis.writes | (escaped if analysis.unknown_writes else set())
    for flags in itertools.product((0, 1), repeat=FLAGS):
        tensors = {name: torch.full((4,), 100 * ord(name)) for name in TENSORS}
        arguments = *tensors.values(), torch.tensor(flags, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
        interpret(kernel, [1], Call(arguments, {}))
        written = {name for name, tensor in tensors.items() if tensor.ne(100 * ord(name)).any()}
        assert written <= predicted, f"a write was missed in\n{source}"


def hunt(count, folder, part=0, **options):
    @seed(part)
    @settings(max_examples=count, **options)
    @given(statements(depth=3, may_return=True))
    def run(lines):
        check_kernel(lines, folder)

    run()


def test_observed_writes_are_predicted(long_fuzz, part, tmp_path):
    hunt(500 if long_fuzz else 100, tmp_path, part)


@pytest.mark.parametrize("fault", ["loops carry nothing", "branches carry nothing", "atomics only read"])
@pytest.mark.slow
def test_hunt_catches_a_planted_fault(fault, monkeypatch, tmp_path):
    monkeypatch.setattr(accesses, "_cache", type(accesses._cache)())
    exits = points_to.exits
    if fault == "loops carry nothing":
        monkeypatch.setattr(
            points_to,
            "exits",
            lambda region, name: [] if region and region[0].arguments and name == "scf.yield" else exits(region, name),
        )
    elif fault == "branches carry nothing":
        monkeypatch.setattr(points_to._Function, "_add_branch", lambda *_: None)
    else:
        monkeypatch.setitem(op_effects.MEMORY, "tt.atomic_rmw", (op_effects.Access.READ,))
    with pytest.raises(AssertionError, match="a write was missed"):
        hunt(1000, tmp_path, phases=[Phase.generate], report_multiple_bugs=False)
