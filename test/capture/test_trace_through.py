"""`install(trace_through=...)`, on a small library with the habits of real ones."""

import logging

import pytest
import torch
from support import Recorder, load_source, numbers

import torch_triton_hop as tth
from torch_triton_hop.errors import PackageNameError

pytestmark = pytest.mark.usefixtures("plugin")


LIBRARY = """
import functools, importlib.util, threading
import torch
from support import double

LOCK, REGISTRY, CALLS = threading.Lock(), {"op": double}, {"count": 0}
LOG, SCALE, MODE = [], torch.ones(()), 1

def plus_one(function):
    @functools.wraps(function)
    def wrapper(x, step=1):
        return function(x) + step
    return wrapper

@torch.compiler.disable
def plain(x):
    return double(x)

@torch.compiler.disable(recursive=False)
def shallow(x):
    return double(x)

@plus_one
@torch.compiler.disable
def decorated(x):
    return double(x)

@torch.compiler.disable
@plus_one
@torch.compiler.disable
def hidden_twice(x):
    return double(x)

class Layer(torch.nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        return self.static(x) + 1

    @staticmethod
    @torch.compiler.disable
    def static(x):
        return double(x)

class Function(torch.autograd.Function):
    @staticmethod
    @torch.compiler.disable
    def forward(ctx, x):
        return double(x)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx, gradient):
        return double(gradient.contiguous())

layer = Layer()

def applied(x):
    return Function.apply(x)

def registered(name):
    with LOCK:
        return REGISTRY[name]

@functools.cache
def is_installed(package):
    return importlib.util.find_spec(package) is not None

@torch.compiler.disable
def dispatched(x):
    return registered("op")(x) + is_installed("no_such_package") + 2 * is_installed("torch")

def ticket():
    with LOCK:
        CALLS["count"] += 1
        return CALLS["count"]

def note(text):
    with LOCK:
        LOG.append(text)

def scale():
    with LOCK:
        return float(SCALE)

def enroll():
    with LOCK:
        LOG.append(None)
        return len(LOG)

def mode():
    with LOCK:
        return MODE

def store_mode(new):
    global MODE
    MODE = new

def swap_mode(new):
    if new < 0:
        raise ValueError
    with LOCK:
        old = MODE
        store_mode(new)
        return old

@functools.cache
def workspace(size):
    return torch.zeros(size)

FREE, TURN = [1, 2, 3, 4], {"side": 1}

def slot():
    with LOCK:
        if not FREE:
            return 0
        FREE.remove(first := FREE[0])
        return first

def side():
    with LOCK:
        if TURN["side"]:
            TURN["side"] = {1: 2, 2: 3, 3: 1}[TURN["side"]]
        return TURN["side"]

@functools.cache
def calibrated(x):
    return x.max()

@torch.compiler.disable
def taking(x):
    return x * slot()

@torch.compiler.disable
def turning(x):
    return x * side()

@torch.compiler.disable
def calibrating(x):
    return x * calibrated(SCALE.add_(1))

@torch.compiler.disable
def enrolling(x):
    return x + enroll()

@torch.compiler.disable
def swapping(x):
    return x * swap_mode(5)

@torch.compiler.disable
def assigning(x):
    store_mode(MODE + 1)
    return x * mode()

@torch.compiler.disable
def accumulating(x):
    return workspace(x.shape[0]).add_(x)

@torch.compiler.disable
def counting(x):
    return x + ticket()

@torch.compiler.disable
def noting(x):
    note("called")
    return x + len(LOG)

@torch.compiler.disable
def scaling(x):
    SCALE.add_(1)
    return x * scale()

@torch.compiler.disable
def registering(x):
    REGISTRY["op"] = torch.neg
    return registered("op")(x)

@torch.compiler.disable
def missing(x):
    try:
        return registered("absent")(x)
    except KeyError:
        return x - 1
"""


@pytest.fixture
def library(tmp_path):
    return load_source(LIBRARY, tmp_path)


def compiled_call(library, name, backend, **options):
    return torch.compile(lambda x: getattr(library, name)(x * 1) * 1, backend=backend, **options)


@pytest.mark.parametrize("name", ["plain", "shallow", "decorated", "hidden_twice", "layer", "applied", "dispatched"])
def test_hidden_code_is_traced_only_when_its_package_is_named(library, device, name):
    x, recorder = numbers(device, 8).requires_grad_(name == "applied"), Recorder("eager")
    with tth.install(trace_through=[library.__name__]):
        assert torch.equal(compiled_call(library, name, recorder, fullgraph=True)(x), getattr(library, name)(x))
    assert len(recorder.launches) == 1 + x.requires_grad
    with tth.install(trace_through=[library.__name__[:-1]]), pytest.raises(torch._dynamo.exc.Unsupported):
        compiled_call(library, name, recorder, fullgraph=True)(x)


def test_a_lookup_is_guarded(library, device):
    tth.install(trace_through=[library.__name__])
    x, recorder = numbers(device, 8), Recorder("eager")
    compiled = compiled_call(library, "dispatched", recorder, fullgraph=True)
    for implementation in (library.double, library.double, torch.neg, library.double):
        library.REGISTRY["op"] = implementation
        assert torch.equal(compiled(x), implementation(x) + 2)
    assert recorder.graphs == 2


@pytest.mark.parametrize(
    "name",
    [
        "counting",
        "noting",
        "scaling",
        "registering",
        "missing",
        "enrolling",
        "swapping",
        "assigning",
        "taking",
        "turning",
        "calibrating",
    ],
)
def test_what_is_no_mere_lookup_runs_as_in_eager(library, tmp_path, name):
    tth.install(trace_through=[library.__name__])
    untouched, x = load_source(LIBRARY + "#", tmp_path), numbers("cpu", 4)
    compiled = compiled_call(library, name, "eager")
    assert [compiled(x).tolist() for _ in range(3)] == [getattr(untouched, name)(x).tolist() for _ in range(3)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cached_tensor_is_made_once(library, dynamic):
    tth.install(trace_through=[library.__name__])
    compiled = compiled_call(library, "accumulating", "aot_eager", dynamic=dynamic, fullgraph=not dynamic)
    assert [compiled(torch.ones(2)).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]


def test_what_the_user_hides_stays_hidden(library, device):
    tth.install(trace_through=[library.__name__])
    x, recorder = numbers(device, 8), Recorder("eager")
    hidden = [torch.compiler.disable(each) for each in (library.plain, library.decorated, library.layer.forward)]
    for each in (*hidden, torch.compiler.disable(library.applied)):
        assert torch.equal(torch.compile(lambda x, each=each: each(x * 1) * 1, backend=recorder)(x), each(x))
        torch._dynamo.reset()
    assert recorder.launches == []


def test_packages_add_up_and_uninstall_forgets_them(library, device):
    x, recorder = numbers(device, 8), Recorder("eager")
    compiled = compiled_call(library, "plain", recorder)
    compiled(x)
    tth.install(trace_through=[library.__name__])
    tth.install(trace_through=["another"])
    tth.install()
    compiled(x)
    assert len(recorder.launches) == 1
    tth.uninstall()
    tth.install()
    compiled(x)
    assert len(recorder.launches) == 1


@pytest.mark.parametrize("names", ["fla", ["liger-kernel"], [torch], [""], ["torch"], ["torch._dynamo"]])
def test_wrong_names_are_refused(names):
    with pytest.raises(PackageNameError, match="Remedy"):
        tth.install(trace_through=names)


MEMOS = """
import collections, functools, logging
import torch
from support import double

logging.Logger.test_warning_once = functools.cache(lambda logger, text: WARNINGS.append(text))
LOGGER, WARNINGS = logging.getLogger(__name__), []

def by_identity(function):
    recent = collections.deque(maxlen=4)

    @functools.wraps(function)
    def wrapper(*args):
        key = [(id(each), each._version) if torch.is_tensor(each) else each for each in args]
        for its_key, _, result in recent:
            if its_key == key:
                return result
        recent.append((key, args, function(*args)))
        return recent[-1][2]
    return wrapper

@by_identity
def positions(lengths, step):
    return torch.repeat_interleave(lengths) * step

def packed(lengths):
    LOGGER.test_warning_once("packed")
    return double(positions(lengths, 1)) + positions(lengths, 1) + positions(lengths, 3)
"""


def test_a_cache_by_identity_is_traced_past_and_a_warning_is_given_once(device, tmp_path):
    memos = load_source(MEMOS, tmp_path)
    with tth.install(trace_through=[memos.__name__]):
        compiled = torch.compile(memos.packed, backend=(recorder := Recorder()), fullgraph=True)
        for values in ([2, 3], [4, 0], [1, 7]):
            lengths = torch.tensor(values, device=device)
            assert torch.equal(compiled(lengths), memos.packed(lengths))
    del logging.Logger.test_warning_once
    assert (recorder.graphs, memos.WARNINGS) == (1, ["packed"])
    assert sum(node.target is torch.repeat_interleave for node in recorder.launches[0].graph.nodes) == 2
