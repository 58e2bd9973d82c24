"""Generated programs of views, in-place ops and launches: compiled must equal eager."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support import load_source, numbers, observe

from torch_triton_hop.ops import functionalize

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

PRELUDE = """
import torch
import triton
import triton.language as tl

@triton.jit
def mix(src, dst, src_step, dst_step, n):
    i = tl.arange(0, 16)
    source = src.to(tl.pointer_type(tl.float32)) + i * src_step
    destination = dst.to(tl.pointer_type(tl.float32)) + i * dst_step
    value = tl.load(source, i < n) + tl.load(destination, i < n) * 2
    tl.debug_barrier()
    tl.store(destination, value, i < n)
    tl.debug_barrier()
    tl.store(destination + 0 * i, value + tl.load(source, (i < n) & (i == 0)), i == 0)  # sees its own write

@triton.jit
def bump(a, b, a_step, b_step, n):
    i = tl.arange(0, 16)
    tl.atomic_add(a.to(tl.pointer_type(tl.float32)) + i * a_step, 1.0, i < n)
    tl.debug_barrier()
    tl.atomic_add(b.to(tl.pointer_type(tl.float32)) + i * b_step, 10.0, i < n)

def program(v0, v1):
"""

INPUTS = {
    "separate": lambda x, y: (x, y),
    "transposed": lambda x, y: (x.t(), y),
    "parts of larger tensors": lambda x, y: (x[2:6], y[:, 1:5]),
    "one tensor twice": lambda x, y: (x, x),
    "overlapping": lambda x, y: (x[:6], x[2:]),
    "a tensor and its view": lambda x, y: (x, x[2:, 1:]),
    "disjoint": lambda x, y: (x[:4], x[4:]),
    "interleaved": lambda x, y: (x[:, :4], x[:, 4:]),
}
VIEWS = ["{x}[1:]", "{x}[:-1]", "{x}[::2]", "{x}[..., 1:]", "{x}[-1]", "{x}[..., 0]", "{x}.t()", "{x}.detach()"]
FRESH = [
    "{x} + 1",
    "{x}.clone()",
    "{x} * 1",
    "{x} ** 1",  # Inductor would fold this one and the next two away
    "{x} + torch.zeros_like({x})",
    "torch.empty_like({x}).copy_({x})",
    "{x}.flip(0)",
    "torch.zeros_like({x})",
    "torch.empty_like({x}).fill_(3)",
    "torch.cat([{x}, {x} + 2])",
    "{x}.sum(0, keepdim=True) % 7",
]
IN_PLACE = [
    "{x}[1:] = {x}[:-1] ** 1",
    "{x}[1:] = {x}[:-1].clone()",
    "{x}.add_(1)",
    "{x}.zero_()",
    "{x}[0] = 5",
    "{x}.copy_({x}.flip(0))",
    "{x}[-1:] += {y}.max() % 5",
]
OPERANDS = ["{x}", "{x}", "{x}", "{x}.view(torch.int32)", "{x}.expand(2, *{x}.shape)"]


def make_inputs(kind, device):
    return INPUTS[kind](numbers(device, 8, 8), numbers(device, 8, 8))


def room_after(tensor):
    """How many elements a kernel may touch: up to the end of the storage, and so often beyond the view."""
    return tensor.untyped_storage().nbytes() // 4 - tensor.storage_offset()


@st.composite
def programs(draw):
    kind = draw(st.sampled_from(["separate"] * 3 + list(INPUTS)))
    values = dict(zip(("v0", "v1"), make_inputs(kind, "cpu"), strict=True))  # run along, to know the layouts
    lines = []

    def variable():
        return draw(st.sampled_from(sorted(values)))

    def launch():
        names, steps = (variable(), variable()), (draw(st.integers(1, 3)), draw(st.integers(1, 3)))
        most = min(16, *((room_after(values[name]) - 1) // step + 1 for name, step in zip(names, steps, strict=True)))
        operands = [draw(st.sampled_from(OPERANDS)).format(x=name) for name in names]
        arguments = ", ".join(map(str, [*operands, *steps, draw(st.sampled_from([most, (most + 1) // 2]))]))
        return f"{draw(st.sampled_from(['mix', 'bump']))}[(1,)]({arguments})"

    steps = draw(st.lists(st.sampled_from(["view", "fresh", "in place", "launch"]), min_size=2, max_size=9))
    steps.insert(draw(st.integers(1, len(steps))), "launch")
    for step in steps:
        if step == "launch":
            lines.append(launch())
        elif step == "in place":
            lines.append(draw(st.sampled_from(IN_PLACE)).format(x=variable(), y=variable()))
        else:
            expression = draw(st.sampled_from(VIEWS if step == "view" else FRESH)).format(x=variable())
            value = eval(expression, {"torch": torch}, dict(values))
            if value.dim() and value.numel():
                lines.append(f"v{len(values)} = {expression}")
                values[f"v{len(values)}"] = value
    results = draw(st.lists(st.sampled_from(sorted(values)), min_size=1, max_size=4, unique=True))
    lines.append(
        "return "
        + "".join(
            draw(st.sampled_from(["{}, ", "{} * 2, ", "{}.clone(), ", "{} ** 1, "])).format(each) for each in results
        )
    )
    return kind, lines, draw(st.sampled_from([False, False, False, True]))


def check_program(kind, lines, dynamic, backend, device, folder):
    torch._dynamo.reset()
    program = load_source(PRELUDE + "".join(f"    {line}\n" for line in lines), folder).program
    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)
    expected, actual = (observe(fn, lambda: make_inputs(kind, device))[:2] for fn in (program, compiled))
    message = "\n".join(["compiled differs from eager", f"inputs: {kind}, dynamic: {dynamic}", *lines])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=message)


def hunt(count, backend, device, folder, part=0, **options):
    @seed(part)
    @settings(max_examples=count, suppress_health_check=[HealthCheck.too_slow], **options)
    @given(programs())
    def run(program):
        check_program(*program, backend, device, folder)

    run()


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("separate", ["mix[(1,)](v0, v0, 1, 1, 16)", "v0.zero_()", "v1[1:] = v1[:-1] ** 1", "return v0,"]),
        ("a tensor and its view", ["v2 = v0 + 1", "v0.add_(1)", "mix[(1,)](v2, v2, 1, 1, 16)", "return v1 * 2,"]),
    ],
    ids=["the only launch is dead", "no launch has the inputs that overlap"],
)
def test_what_the_long_fuzz_found(kind, lines, functional_backend, device, tmp_path):
    check_program(kind, lines, False, functional_backend, device, tmp_path)


@pytest.mark.long
def test_compiled_equals_eager(long_fuzz, part, functional_backend, device, tmp_path):
    counts = {"aot_eager": 80, "inductor": 20} if long_fuzz else {"aot_eager": 60, "inductor": 12}
    hunt(counts[functional_backend], functional_backend, device, tmp_path, part)


@pytest.mark.slow
def test_hunt_catches_forgotten_offsets(monkeypatch, device, tmp_path):
    monkeypatch.setattr(functionalize, "byte_offset", lambda *_: 0)
    with pytest.raises(AssertionError, match="differs from eager"):
        hunt(200, "aot_eager", device, tmp_path, phases=[Phase.generate], report_multiple_bugs=False)
