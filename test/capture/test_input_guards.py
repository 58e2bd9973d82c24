"""The guard on the memory of a graph's inputs, installed here for graphs of ordinary in-place ops."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from torch_triton_hop.capture.guards import input_memory
from torch_triton_hop.runtime.launcher import extension
from torch_triton_hop.utils import patching

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture(autouse=True)
def graphs():
    """The graphs that are compiled. Each is guarded as if a launch had all of its inputs."""
    compiled = []

    def guarding(original):
        def call_user_compiler(output, module, inputs):
            nodes = zip(module.graph.find_nodes(op="placeholder"), output.graphargs, inputs, strict=True)
            nodes, arguments, tensors = zip(*(each for each in nodes if torch.is_tensor(each[2])), strict=True)
            changed = [index for index, node in enumerate(nodes) if node.meta["example_value"]._version]
            input_memory.guard_memory([each.source for each in arguments], tensors, changed, range(len(nodes)))
            compiled.append(module)
            return original(output, module, inputs)

        return call_user_compiler

    with patching.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", guarding):
        yield compiled


def compile_noting_reasons(function):
    reasons = []
    return torch._dynamo.optimize("eager", guard_fail_fn=lambda fail: reasons.append(fail.reason))(function), reasons


def update(written, a, b):
    return written.add_(a * b)


def views(*storages, start=0):
    """A tensor for each letter. Those of one letter share a storage."""
    pools = {name: torch.ones(64) for name in storages}
    return [pools[name][start + 8 * index :][:4] for index, name in enumerate(storages)]


@pytest.fixture(params=["field", "function"])
def storage_reader(request, monkeypatch):
    """Also the slow way, for a build of torch whose tensors are laid out otherwise."""
    assert extension._storage_field() > 0
    if request.param == "function":
        monkeypatch.setattr(extension, "_storage_field", lambda: -1)
    extension.memory_guard.cache_clear()
    yield
    extension.memory_guard.cache_clear()


@pytest.mark.usefixtures("storage_reader")
@pytest.mark.parametrize(
    ("first", "then", "recompiles"),
    [
        ("abc", "abc", False),
        ("abc", "aac", True),
        ("abc", "aba", True),
        ("abc", "abb", False),  # neither is written
        ("aac", "abc", False),
        ("aaa", "aba", False),
        ("aac", "aaa", True),
        ("aac", "aba", True),
    ],
)
def test_only_new_sharing_with_a_written_input_recompiles(graphs, first, then, recompiles):
    compiled = torch.compile(update, backend="eager")
    compiled(*views(*first))
    compiled(*views(*then, start=4))
    assert len(graphs) == 1 + recompiles


def test_two_written_inputs_that_come_to_share_recompile_with_a_reason():
    compiled, reasons = compile_noting_reasons(lambda keys, values: (keys.add_(1), values.add_(1)))
    compiled(*views(*"ab"))
    compiled(*views(*"aa"))
    assert len(reasons) == 1 and "keys, which the graph writes, now shares a storage with values" in reasons[0]


def test_an_empty_view_shares_nothing_and_hides_nothing(graphs):
    compiled = torch.compile(lambda empty, x, y: (empty.add_(1), x.add_(y)), backend="eager")
    x, y = views(*"ab")
    compiled(x[:0], x, y)
    compiled(y[:0], x, y)
    assert len(graphs) == 1
    x, y = views(*"aa")
    compiled(x[:0], x, y)
    assert len(graphs) == 2


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).requires_grad_(False)
        self.count = torch.nn.Buffer(torch.zeros(4))

    def forward(self, x):
        return self.count.add_(self.layers(x))

    def tied(self):
        self.count.data = self.layers[1].weight.data[0]
        return self


def test_a_buffer_that_moves_with_no_change_to_its_module_recompiles(graphs):
    module = Counter()
    compiled = torch.compile(module, backend="eager")
    for _ in range(3):  # Dynamo then skips the module's own guards
        compiled(torch.ones(4))
    assert len(graphs) == 1
    module.tied()
    compiled(torch.ones(4))
    assert len(graphs) == 2


def test_instances_and_threads_each_get_the_graph_that_suits_them():
    def backend(module, inputs):
        is_tied = len({each.untyped_storage().data_ptr() for each in inputs}) < len(inputs)
        return lambda *_: (is_tied,)

    def is_ever_tied(module):
        return {compiled(module, torch.ones(4)) for _ in range(200)}

    compiled = torch.compile(lambda module, x: module(x) + 1, backend=backend)
    apart, tied = Counter(), Counter().tied()
    assert is_ever_tied(apart) == {False}
    assert is_ever_tied(tied) == {True}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_ever_tied, [tied, apart, tied, apart]))[::2] == [{True}, {True}]


STATE = {"scale": [torch.ones(4)]}


def test_inputs_are_found_wherever_dynamo_finds_them(graphs, monkeypatch):
    closed_over, keyed = torch.ones(4), {torch.float32: torch.ones(4)}

    def step(x, factor):
        x.add_(STATE["scale"][0] * closed_over * factor + sum(keyed.values()))

    compiled = torch.compile(step, backend="eager", dynamic=True)
    for other in (closed_over, STATE["scale"][0], keyed[torch.float32]):
        torch._dynamo.reset()
        graphs.clear()
        compiled(torch.ones(4)[:], 2.0)
        compiled(torch.ones(4)[:], 2.0)
        assert len(graphs) == 1
        compiled(other[:], 2.0)
        assert len(graphs) == 2


def test_the_guard_keeps_no_tensor():
    compiled, inputs = torch.compile(update, backend="eager"), views(*"abc")
    compiled(*views(*"abc"))
    before = list(map(sys.getrefcount, inputs))
    compiled(*inputs)
    assert list(map(sys.getrefcount, inputs)) == before


@pytest.mark.once
def test_the_guard_is_saved_with_a_function_that_is_compiled_ahead(tmp_path):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(update, fullgraph=True).aot_compile((tuple(views(*"abc")), {}))
        compiled.save_compiled_function(str(tmp_path / "update"))
        with open(tmp_path / "update", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    for each in (compiled, loaded):
        assert each(*views(*"abb")).tolist() == [2] * 4
        with pytest.raises(RuntimeError, match="now shares a storage"):
            each(*views(*"aab"))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_losing_alignment_recompiles_and_gaining_it_does_not(graphs, device):
    pool = torch.ones(64, device=device)
    compiled, reasons = compile_noting_reasons(lambda x: x * 2)
    for start in (0, 4, 1, 2, 8):
        compiled(pool[start:][:8])
    assert len(graphs) == 2 and "x is no longer aligned to 16 bytes" in reasons[0]


def test_alignment_does_not_matter_on_the_cpu(graphs):
    compiled = torch.compile(lambda x: x * 2, backend="eager")
    for start in (0, 1):
        compiled(torch.ones(64)[start:][:8])
    assert len(graphs) == 1


@torch.library.custom_op("test_input_guards::address", mutates_args=())
def address(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.data_ptr(), device=x.device)


address.register_fake(lambda x: x.new_empty((), dtype=torch.int64))


@pytest.mark.once
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", ["offset", "storage", "assumed"])
def test_inductor_copies_no_input_that_has_lost_its_alignment(device, case, dynamic):
    pool = torch.ones(64, device=device)
    view = (lambda x: torch.from_dlpack(x)) if case == "storage" else (lambda x: x)
    counters.clear()
    with fresh_cache(), torch._inductor.config.patch(assume_aligned_inputs=case == "assumed"):
        for _ in range(2):  # the second time from the caches
            torch._dynamo.reset()
            compiled = torch.compile(lambda x: address(x), dynamic=dynamic)
            for start in (0, 4, 3, 5, 8):
                x = view(pool[start:][:8])
                assert compiled(x).item() == x.data_ptr()
    assert counters["aot_autograd"]["autograd_cache_hit"] > 0
