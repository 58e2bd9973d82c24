"""`explain`: true to what is compiled and run, and without effect on anything else."""

import contextlib
import dataclasses
import html
import json
import re
import threading

import fusing
import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, double, double_kernel, numbers, tile_kernel
from torch._inductor.utils import run_and_get_code
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.diagnostics.explain.report import GraphBreak, Report
from torch_triton_hop.utils import events

pytestmark = pytest.mark.usefixtures("plugin")


CONFIGS = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return double(grad)


def new_kernel():
    """Kernels remember their GPU, and `launches` brings its own."""

    @triton.jit
    def triple_kernel(src, dst, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(dst + i, tl.load(src + i, i < n) * 3, i < n)

    return triple_kernel


def fastest(device):
    return "interpreter" if device == "cpu" else "C launcher"


def text_at(entry):
    return entry.source.split(": ", 1)[1]


def test_entry_of_a_launch(device):
    x, out = numbers(device, 100), torch.zeros(100, device=device)
    report = tth.explain(double, x, out=out)
    (launch,) = report.launches
    assert torch.equal(out, x * 2)
    assert (launch.kernel, launch.grid, launch.path) == ("double_kernel", (2, 1, 1), fastest(device))
    assert launch.source.startswith(f"{double.__code__.co_filename}:{double.__code__.co_firstlineno + 3}: double_k")
    assert (launch.reads, launch.writes, launch.copies, launch.config) == (("src",), ("dst",), (), None)
    assert launch.reasons == tth.analyze(double_kernel, x, out, 100, BLOCK=64).reasons
    assert launch.captured and not launch.backward and not report.graph_breaks
    assert repr(report) == str(report) and str(report).startswith("1 launch, no copies, no graph breaks\n")
    assert all(part in report.details() for part in (launch.source, *launch.reasons, launch.path))


@pytest.mark.parametrize("captured", [True, False])
def test_descriptors_and_plain_data(device, captured):
    def fn(x, out):
        descriptors = [TensorDescriptor.from_tensor(each, [8, 16]) for each in (x[:, :32], out)]
        tile_kernel[(2, 2)](*descriptors)

    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    report = tth.explain(
        fn if captured else torch.compiler.disable(fn), numbers(device, 16, 48), numbers(device, 16, 32)
    )
    (launch,) = json.loads(json.dumps(dataclasses.asdict(report)))["launches"]
    src, dst = launch["descriptors"]
    assert launch["captured"] == captured and launch["grid"] == [2, 2, 1]
    assert (src["parameter"], src["shape"], src["strides"], src["block_shape"]) == ("src", [16, 32], [48, 1], [8, 16])
    assert dst["tensor"] == ("out (float32[16, 32])" if captured else "float32[16, 32]")
    assert "strides [48, 1]" in report.details()


def test_html_escapes_the_users_text(device):
    def fn(x):
        double_kernel[(1,)](x, x, 8, BLOCK=8)  # <script>&

    page = tth.explain(fn, numbers(device, 8))._repr_html_()
    assert page.index("Captured: double_kernel") < page.index("<details>") and "<details open" not in page
    assert html.escape("<script>&") in page and html.escape("i < n") in page and "<script>" not in page


def test_summary_gives_the_cause_and_fix_of_each_finding(device):
    kernel = new_kernel()
    kernel.add_pre_run_hook(lambda *args, **kwargs: None)

    def fn(x, y):
        for _ in range(2):
            double(y, y)
        z = folded_copy_is_written(x, y)
        print("done")
        kernel[(1,)](z, z, 8, BLOCK=8)

    report = tth.explain(fn, numbers(device, 64), numbers(device, 64))
    starts = [
        "4 launches (1 not captured), 1 copy, 2 graph breaks",
        "Captured: double_kernel (3 launches)",
        "Not captured: triple_kernel (1 launch)",
        "  fix    Remove the graph break",
        f"Graph break at {report.graph_breaks[0].source}",
        "  cause  ",
        "  fix    Move this line",
        f"Graph break at {report.graph_breaks[1].source}",
        "  cause  The kernel has pre-run hooks.",
        "  fix    Allow a graph break",
        f"Copy of `dst` at {report.launches[2].source}",
        "  cause  its old value",
        "  fix    To avoid it",
        "For each launch",
    ]
    lines = [line for line in str(report).splitlines() if not line.startswith("   ")]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_summary_stays_short():
    report = Report((), tuple(GraphBreak(f"model.py:{line}", "why") for line in range(50)), ())
    assert len(str(report).splitlines()) == 12 and "and 47 more" in str(report)
    assert "model.py:49" in report.details()


def test_no_launches_and_bad_calls():
    assert str(tth.explain(lambda: None)) == "No Triton launches, no graph breaks"
    with pytest.raises(TypeError, match="not a Tensor"):
        tth.explain(torch.ones(1))


def test_warm_caches_modules_and_compiled_functions_give_one_report(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return double(x)

        @torch.compile
        def method(self, x):
            return double(x)

    x, compiled, in_place = numbers(device, 100), torch.compile(double), Model()
    compiled(x)
    in_place.compile()
    expected = tth.explain(double, x)
    assert len(expected.launches) == 1
    for fn in (double, compiled, Model(), torch.compile(Model()), in_place, Model().method):
        assert tth.explain(fn, x) == expected


def test_options_of_a_compiled_function_count(device):
    def is_dynamic(x):
        return not torch.fx.experimental.symbolic_shapes.has_static_value(x.shape[0])

    def by_size(x):
        return double(double(x)) if is_dynamic(x) else double(x)

    x = numbers(device, 200)
    assert len(tth.explain(by_size, x).launches) == 1
    report = tth.explain(torch.compile(by_size, dynamic=True, mode="reduce-overhead"), x)
    assert [each.grid for each in report.launches] == [(4, 1, 1)] * 2
    assert "CUDA graphs were left off" in report.notes[0]
    assert "`aot_eager`" in tth.explain(torch.compile(lambda: None, backend="aot_eager")).notes[0]


@pytest.mark.parametrize("installed", [True, False])
def test_users_compilations_are_left_alone(device, installed):
    def fn(x):
        return x.view(-1)

    if not installed:
        tth.uninstall()
    recorder, before = Recorder("eager"), (JITFunction.run, dict(events.LISTENERS))
    compiled = torch.compile(fn, backend=recorder)
    compiled(numbers(device, 4))
    tth.explain(compiled, numbers(device, 6))
    assert tth.explain(double, numbers(device, 100)).launches[0].captured
    with pytest.raises(ZeroDivisionError):
        tth.explain(torch.compiler.disable(lambda: 1 / 0))
    compiled(numbers(device, 4))
    assert recorder.graphs == 1
    assert (JITFunction.run, dict(events.LISTENERS)) == before


def test_only_a_listener_gives_launches_a_call_id(device):
    def description():
        recorder = Recorder("eager")
        torch.compile(double, backend=recorder)(numbers(device, 8))
        return json.loads(recorder.launches[0].args[0])

    with events.listen((seen := []).append):
        with_id = description()
    traced, ran = (each for each in seen if isinstance(each, events.LaunchTraced | events.LaunchRan))
    assert with_id.pop("call_id") == traced.launch.description.call_id == ran.launch.description.call_id
    assert with_id == description()


def test_frames_behind_a_break_keep_no_shapes_and_no_entries(device):
    def inner(x):
        torch._dynamo.graph_break()
        return double(x)

    def fn(x):
        return inner(x)

    reports = [tth.explain(fn, numbers(device, size)) for size in (100, 100, 200)]
    assert reports[0] == reports[1]
    assert [text_at(each) for each in reports[0].graph_breaks] == ["torch._dynamo.graph_break()"]
    recorder = Recorder("eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.compile(fn, backend=recorder)(numbers(device, 300))
    assert [node.kwargs["arguments"]["n"] for node in recorder.launches] == [300]


def test_launch_that_breaks_the_graph_runs_eagerly(device):
    kernel = new_kernel()
    kernel.add_pre_run_hook(lambda *args, **kwargs: None)

    def fn(x):
        y = double(x)
        kernel[lambda meta: (128 // meta["BLOCK"],)](y, y, 100, BLOCK=32)
        return double(y)

    report = tth.explain(fn, numbers(device, 100))
    assert [each.captured for each in report.launches] == [True, False, True]
    eager, (graph_break,) = report.launches[1], report.graph_breaks
    assert (eager.kernel, eager.grid, eager.writes) == ("triple_kernel", (4, 1, 1), ("dst",))
    assert eager.path == ("interpreter" if device == "cpu" else "Triton's own launch")
    assert eager.source == graph_break.source and text_at(eager).startswith("kernel[lambda")
    assert "pre-run hooks" in graph_break.reason and "(eager, not captured)" in report.details()


def test_kernel_that_only_the_interpreter_can_run():
    def python_kernel(dst):
        with contextlib.nullcontext():
            tl.store(dst, 1)

    kernel, x = InterpretedFunction(python_kernel), torch.zeros(1)
    report = tth.explain(lambda x: kernel[(1,)](x), x)
    assert x.item() == 1 and "cannot compile" in report.graph_breaks[0].reason
    assert [(each.path, each.writes, each.captured) for each in report.launches] == [("interpreter", ("dst",), False)]


def test_compiled_function_that_uncompiled_code_calls(device):
    x, inner = numbers(device, 100), torch.compile(double)
    inner(x)
    assert [each.captured for each in tth.explain(torch.compiler.disable(lambda x: inner(x)), x).launches] == [True]


def test_other_threads_are_not_reported(device):
    def fn(x):
        (thread := threading.Thread(target=double, args=(x, x))).start()
        thread.join()

    x = torch.ones(8, device=device)
    assert not tth.explain(torch.compiler.disable(fn), x).launches
    assert x.tolist() == [2] * 8


def test_loop_and_dead_launch(device):
    def fn(x):
        double(x)
        for _ in range(3):
            double(x, x)
        double(x, x, 10)

    report = tth.explain(fn, numbers(device, 100))
    assert [each.grid[0] for each in report.launches] == [2, 2, 2, 1, 2]
    assert report.launches[-1].path == "not run" and "nothing uses" in report.launches[-1].path_reason
    assert "Launches 1 to 3: double_kernel" in report.details()


@pytest.mark.once
def test_branches(device):
    def fn(flag, x):
        return torch.cond(flag, lambda x: double(x), lambda x: double(x, n=10), (x,))

    taken, other = tth.explain(fn, torch.tensor(False, device=device), numbers(device, 100)).launches
    assert (taken.grid[0], taken.path, other.grid[0], other.path) == (1, fastest(device), 2, "not run")
    assert "branch" in other.path_reason


def test_triton_op(device):
    @torch.library.triton_op("explained::double", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(double_kernel)[(1,)](x, out, x.numel(), BLOCK=64)
        return out

    op.register_autograd(lambda ctx, grad: op(grad))
    report = tth.explain(lambda x: op(x), numbers(device, 64).requires_grad_())
    assert [(each.backward, each.path) for each in report.launches] == [
        (False, fastest(device)),
        (True, fastest(device)),
    ]
    assert all(text_at(each).startswith("torch.library.wrap_triton") for each in report.launches)


def test_exported_program(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return double(x)

    x = numbers(device, 100)
    (launch,) = tth.explain(torch.export.export(Model(), (x,)).module(), x).launches
    assert (launch.reads, launch.writes, launch.path) == (("src",), ("dst",), fastest(device))


@pytest.mark.parametrize("captured", [True, False])
def test_backward_is_reported_and_changes_no_gradient(device, captured):
    def fn(hidden, leaf):
        return {"a": Double.apply(hidden), "b": Double.apply(leaf)}

    leaf = numbers(device, 64).requires_grad_()
    hidden = leaf * leaf
    hidden.retain_grad()
    report = tth.explain(fn if captured else torch.compiler.disable(fn), hidden, leaf)
    assert [each.backward for each in report.launches][:3] == [False, False, True]
    assert all(each.captured == captured and each.path != "not run" for each in report.launches)
    assert leaf.grad is None and hidden.grad is None and not report.notes
    hidden.sum().backward()
    assert torch.equal(leaf.grad, leaf * 2)


def test_backward_that_fails_or_has_run_already(device):
    class Forward(torch.autograd.Function):
        forward = staticmethod(Double.forward)

    def step(x):
        (y := Double.apply(x)).backward(torch.ones_like(x))
        return y

    x = numbers(device, 64).requires_grad_()
    report = tth.explain(torch.compiler.disable(lambda x: Forward.apply(x)), x)
    assert len(report.launches) == 1 and "NotImplementedError" in report.notes[0]
    report = tth.explain(torch.compiler.disable(step), x)
    assert [each.backward for each in report.launches] == [False, True] and not report.notes


def test_backward_that_is_not_reached(device):
    report = tth.explain(lambda x: Double.apply(x).detach(), numbers(device, 64).requires_grad_())
    assert [(each.backward, each.path) for each in report.launches] == [(False, fastest(device)), (True, "not run")]


def test_launch_that_follows_addresses(device):
    @triton.jit
    def gather_kernel(table, dst):
        tl.store(dst, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    x = numbers(device, 4)
    table = torch.tensor([x.data_ptr()], device=device)
    (launch,) = tth.explain(lambda table, out: gather_kernel[(1,)](table, out), table, numbers(device, 1)).launches
    assert launch.path == ("interpreter" if device == "cpu" else "C launcher")
    assert any("unknown origin may be read" in reason for reason in launch.reasons)


def test_paths_on_a_gpu(device, launches, monkeypatch):
    @triton.jit
    def convert_kernel(dst, value: tl.float32):
        tl.store(dst, value)

    kernel = new_kernel()

    def fn(x):
        kernel[(1,)](x, x, 8, BLOCK=8)
        convert_kernel[(1,)](x, 5)

    covered, converted = tth.explain(fn, numbers(device, 8)).launches
    assert (covered.path, covered.path_reason) == ("C launcher", None)
    assert converted.path != "C launcher" and "convert a Python int to fp32" in converted.path_reason
    assert "triple_kernel" not in launches
    seen = []
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [seen.append])
    assert all("launch hook" in each.path_reason for each in tth.explain(fn, numbers(device, 8)).launches)
    assert len(seen) == 2


@pytest.mark.parametrize("how", ["captured", "one config", "eager", "fast"])
def test_chosen_config(device, launches, how):
    tuned = triton.autotune(CONFIGS[:1] if how == "one config" else CONFIGS, key=["n"])(new_kernel())
    tuned = tth.fast_launch(tuned) if how == "fast" else tuned

    def fn(x, out):
        for _ in range(2):
            tuned[lambda meta: (128 // meta["BLOCK"],)](x, out, 128)
            x = out

    fn = torch.compiler.disable(fn) if how in ("eager", "fast") else fn
    for _ in range(3 if how == "fast" else 0):  # then no Python is left in the launch
        fn(numbers(device, 128), numbers(device, 128))
    first, second = tth.explain(fn, numbers(device, 128), numbers(device, 128)).launches
    assert first == second and text_at(first).startswith("tuned[lambda")
    assert first.config == tuned.best_config.all_kwargs() and first.grid == (128 // first.config["BLOCK"], 1, 1)
    assert first.path == ("Triton's own launch" if how == "eager" else "C launcher")


def test_fast_launch_is_fast_again_afterwards(device, launches):
    kernel, x = tth.fast_launch(new_kernel()), numbers(device, 8)
    fn = torch.compiler.disable(lambda x: kernel[(1,)](x, x, 8, BLOCK=8))
    assert [each.path for each in tth.explain(fn, x).launches] == ["C launcher"]
    launches.clear()
    fn(x)
    assert launches == []


# Copies. Inductor folds `copy_` away, and these compute only with launches, so each kernel of Inductor's is a copy.


def old_value_is_used(x, y):
    old = torch.empty_like(x).copy_(x)
    double(x, x)
    return double(old)


def folded_copy_is_written(x, y):
    return double(y, torch.empty_like(x).copy_(x), 32)


def folded_copy_is_also_read(x, y):
    result = double(x)
    return double(torch.empty_like(x).copy_(result), result)


def gets_other_strides(x, y):
    return double(torch.empty_like(y).view(8, 8).t().copy_(x.view(8, 8)))


def result_outlives_the_input(x, y):
    double(y, x)
    return torch.empty_like(x).copy_(x)


def input_is_changed_first(x, y):
    double(y, x.zero_())


def launch_reads_the_old_value_of_a_changed_input(x, y):
    old = torch.empty_like(x).copy_(x)
    double(old, x.zero_())


def in_place(x, y):
    double(y, x)
    return double(x[8:], x[8:])


class OverwritesSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return double(grad, ctx.saved_tensors[0].detach(), 32), None


def copies_in(code):
    """Those that Inductor's own kernels make: each of their outputs."""
    if "triton_heuristics" in code:
        return len(re.findall(r"tl\.store\((?:in_)?out_ptr", code))
    return sum(
        len(re.findall(r"(?<!const )float\* +\w*out_ptr", each)) for each in re.findall(r"kernel\(([^)]*)\)", code)
    )


ON_OLDEST_TORCH = pytest.mark.skipif(torch.__version__ >= "2.12", reason="later versions may keep the copy as it is")


def overwrites_saved(x, y):
    return OverwritesSaved.apply(x, y)


USERS_OWN_STORES = {
    input_is_changed_first: (1,),
    launch_reads_the_old_value_of_a_changed_input: (1,),
    gets_other_strides: (0, 1),  # Inductor may fuse it with the other
}


@pytest.mark.once
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (in_place, []),
        pytest.param(old_value_is_used, [("dst", "old value is used afterwards")], marks=ON_OLDEST_TORCH),
        (folded_copy_is_written, [("dst", "input of the graph")]),
        (folded_copy_is_also_read, [("src", "merged it with `dst`")]),
        (result_outlives_the_input, [("dst", "needed apart")]),
        (input_is_changed_first, []),
        (launch_reads_the_old_value_of_a_changed_input, [("dst", "old value is used afterwards")]),
        (overwrites_saved, []),
        pytest.param(gets_other_strides, [("src", "other strides")], marks=pytest.mark.slow),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_copies_are_those_of_the_generated_code(device, fn, expected):
    x, y = numbers(device, 64).requires_grad_(fn is overwrites_saved), numbers(device, 64)
    with torch._inductor.config.patch(fusing.OFF):  # a copy that is fused has no kernel of its own
        report, codes = run_and_get_code(tth.explain, fn, x, y)
    copies = [copy for launch in report.launches for copy in launch.copies]
    users_own = USERS_OWN_STORES.get(fn, (0,))
    assert sum(map(copies_in, codes)) - len(copies) in users_own, report
    for copy, (name, words) in zip(copies, expected, strict=True):
        assert copy.parameter == name and words in copy.reason


@pytest.mark.slow
def test_copy_that_aot_autograd_makes(device):
    def fn(x):
        double(x.mul_(3), x)

    x = numbers(device, 64).requires_grad_().clone()
    report, (code, *_) = run_and_get_code(tth.explain, fn, x)
    assert copies_in(code) == 2  # the product, and what AOTAutograd copies back
    assert ["AOTAutograd copies" in copy.reason for copy in report.launches[0].copies] == [True], report


def test_item_is_a_break_with_a_fix_unless_the_function_has_fullgraph(device):
    def fn(x, n):
        return double(x, torch.zeros_like(x), n.item())

    inputs = numbers(device, 64), torch.tensor(64, device=device)
    assert "fullgraph=True" in str(tth.explain(fn, *inputs))
    assert tth.explain(torch.compile(fn, fullgraph=True), *inputs).graph_breaks == ()
