"""The C launcher against a mock driver, with real Hopper binaries that Triton compiles offline."""

import contextlib
import ctypes
import struct
import sys

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_gpu import contexts, fail_call, parameter_sizes, set_on_launch
from mock_triton import no_replay
from support import tile_kernel

from torch_triton_hop.compat.triton_compiler import HOPPER, specialize
from torch_triton_hop.description.kernel_id import KernelId
from torch_triton_hop.description.launch import Description, Launch
from torch_triton_hop.description.parameters import Constant, DataPtr, Descriptor, Group, Pointer, Scalar
from torch_triton_hop.errors import DriverError
from torch_triton_hop.runtime import entry
from torch_triton_hop.runtime.launcher import call_site, dispatch_cache, extension, packing
from torch_triton_hop.runtime.launcher.packing import Slot
from torch_triton_hop.runtime.triton_launch import call_arguments

pytestmark = pytest.mark.usefixtures("plugin")


DEVICE, STREAM = 1, 77


class MockDriver:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.binaries, self.handed_to_triton = [], []
        fail_call(self.library, "")
        set_on_launch(self.library, None)
        for name in ("launches", "encodes"):
            self.int(name).value = 0
        self.handle("context").value = 100 + DEVICE

    def int(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def handle(self, name):
        return ctypes.c_ssize_t.in_dll(self.library, name)

    def compiled_binary(self, launch):
        chosen = specialize(launch.description.kernel.resolve(), *call_arguments(launch), HOPPER)
        binary = triton.compile(chosen.source, target=HOPPER, options=vars(chosen.options))
        self.binaries.append(binary)
        # The binary's own idea of its parameters decides how many bytes the mock reads.
        self.sizes = parameter_sizes(binary)
        (ctypes.c_int * 512).in_dll(self.library, "parameter_sizes")[: len(self.sizes) + 1] = [*self.sizes, 0]
        return binary

    def parameters(self, formats):
        rows = (ctypes.c_char * 128 * 512).in_dll(self.library, "parameters")
        pairs = zip(formats.split(), self.sizes, rows, strict=False)
        assert len(formats.split()) == len(self.sizes)
        values = [struct.unpack(layout, row.raw[:size]) for layout, size, row in pairs]
        return [value[0] if len(value) == 1 else value[:10] for value in values]

    def geometry(self):
        return list((ctypes.c_uint * 8).in_dll(self.library, "geometry"))


@pytest.fixture
def driver(mock_library, monkeypatch):
    mock = MockDriver(mock_library)
    module = extension.load_launcher(str(mock_library), mock.library)
    monkeypatch.setattr(extension, "launcher", lambda: module)
    monkeypatch.setattr(call_site, "compiled_binary", mock.compiled_binary)
    monkeypatch.setattr(call_site, "run_directly", mock.handed_to_triton.append)
    monkeypatch.setattr(call_site, "make_replay", no_replay)
    monkeypatch.setattr(packing, "load_function", lambda binary, device: 1)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    yield mock
    monkeypatch.undo()
    if torch.cuda.is_available():
        extension.launcher.__wrapped__()  # the C module is shared, and must open the real driver again


def make_call_site(kernel, parameters, roles, operands, grid=(1, 1, 1), descriptors=None, offsets=None, **options):
    description = Description(KernelId.of(kernel), parameters, 0, options)
    template = entry.dump_template(Launch(description, grid, operands, descriptors or {}, offsets or {}))
    return entry.launch_site([(description.to_text(), template)], roles, DEVICE)


@triton.jit
def store_number(out, number):
    tl.store(out, number)


def number_site(**options):
    parameters = {"out": Pointer("float32"), "number": Scalar()}
    operands = {"out": Slot(0), "number": Slot(1)}
    return make_call_site(store_number, parameters, "tsn", operands, grid=[Slot(2), 2, 3], **options)


def tile_site(**fields):
    fields = {"shape": [Slot(2), 64], "strides": [Slot(3), 1], "block_shape": [16, 32], "padding": "nan", **fields}
    descriptors = {"src": fields, "dst": {**fields, "padding": "zero"}}
    parameters = {"src": Descriptor("float32"), "dst": Descriptor("float32")}
    return make_call_site(tile_kernel, parameters, "ttnn", {"src": Slot(0), "dst": Slot(1)}, descriptors=descriptors)


def test_every_kind_of_parameter(driver):
    @triton.jit
    def kernel(out, small, one, pair, flag, real, precise: tl.float64, huge, nothing, BLOCK: tl.constexpr):
        tl.store(out, small + one + pair[0] + tl.load(pair[1]) + flag + real + precise + huge)

    parameters = dict.fromkeys(kernel.arg_names, Scalar())
    parameters.update(out=Pointer("float32"), pair=Group((Scalar(), Pointer("int16")), None))
    parameters.update(nothing=Constant(None), BLOCK=Constant(4))
    operands = {"out": Slot(0), "small": -5, "one": 1, "pair.0": Slot(1), "pair.1": Slot(0), "flag": True}
    operands.update(real=Slot(2), precise=0.1, huge=2**63 + 1)
    launch = make_call_site(kernel, parameters, "tsso", operands, offsets={"pair.1": Slot(3)}, num_warps=2)
    x = torch.zeros(8)
    launch(x, -(2**40), 0.25, 6)
    expected = [x.data_ptr(), -5, -(2**40), x.data_ptr() + 6, True, 0.25, 0.1, 2**63 + 1, 0, 0]
    assert driver.parameters("Q i q Q ? f d Q Q Q") == expected
    assert driver.geometry() == [1, 1, 1, 64, 0, 1, 0, 0]
    assert driver.handle("stream_of_launch").value == STREAM + DEVICE


def test_address_as_an_integer(driver):
    parameters = {"out": Pointer("float32"), "number": DataPtr()}
    launch = make_call_site(store_number, parameters, "t", {"out": Slot(0), "number": Slot(0)}, offsets={"number": 12})
    launch(x := torch.empty(2**24))  # mapped high, like GPU memory; on the heap, its address could fit in 32 bits
    assert driver.parameters("Q Q Q Q") == [x.data_ptr(), x.data_ptr() + 12, 0, 0]


def test_a_bool_that_is_a_constexpr_picks_the_binary(driver):
    @triton.jit
    def kernel(out, FLAG: tl.constexpr):
        tl.store(out, 3 if FLAG else 4)

    launch = make_call_site(
        kernel, {"out": Pointer("float32"), "FLAG": Scalar()}, "ts", {"out": Slot(0), "FLAG": Slot(1)}
    )
    for flag in (True, False, True):
        launch(x := torch.zeros(8), flag)
        assert driver.parameters("Q Q Q") == [x.data_ptr(), 0, 0]
    assert [binary.src.constants for binary in driver.binaries] == [{(1,): True}, {(1,): False}]


@pytest.mark.long
def test_a_cache_entry_serves_only_what_triton_specializes_alike(driver):
    edges = st.sampled_from([0, 1, 16, 2**31, -(2**31), 2**32, 2**63, 2**64 - 16])
    integers = st.builds(lambda edge, step: edge + step, edges, st.sampled_from([-16, -1, 0, 1, 15]))
    calls = st.tuples(st.integers(0, 8), st.one_of(integers, st.booleans(), st.floats()))
    memory, asked, known = torch.zeros(16), [], {}

    def learn(key, *operands):
        asked.append(operands)
        return known.setdefault(key, dispatch_cache.CacheEntry(lambda *_: asked.append(operands)))

    def specialization(operands):
        source = specialize(store_number, operands, {}, HOPPER).source
        return source.signature, source.constants, source.attrs

    @settings(max_examples=400)
    @given(calls, calls)
    def check(first, second):
        launch = extension.launcher().batch_dispatcher(b"ts", known, learn)
        for start, number in first, (first[0], second[1]), (second[0], second[1]):
            launch(memory[start:], number)
            assert specialization(asked[-1]) == specialization((memory[start:], number))

    check()


def test_binaries_are_chosen_once_for_each_class(driver):
    launch, x = number_site(), torch.zeros(8)
    for number in (2, 3, 16, 5, 32, 1, 7, 1):
        launch(x, number, 4)
    assert (len(driver.binaries), driver.int("launches").value) == (3, 8)
    assert driver.geometry()[:3] == [4, 2, 3]


def test_empty_grid_launches_nothing_and_huge_grid_raises(driver):
    launch, x = number_site(), torch.zeros(8)
    launch(x, 2, 0)
    with pytest.raises(OverflowError, match="store_number"):
        launch(x, 2, 2**32 + 1)
    assert driver.int("launches").value == 0


def test_tensor_maps_are_encoded_only_when_they_change(driver):
    launch, x, y, z = tile_site(), *(torch.zeros(48, 80) for _ in range(3))
    counts = []
    for operands in (x, y, 32, 64), (x, y, 32, 64), (x, z, 32, 64), (x, z, 48, 64), (x, z, 48, 80):
        launch(*operands)
        counts.append(driver.int("encodes").value)
    assert counts == [2, 2, 3, 5, 7]
    float32, swizzle_128_bytes = 7, 3
    maps = [(float32, 2, t.data_ptr(), 64, 48, 320, 32, 16, swizzle_128_bytes, nan) for t, nan in ((x, 1), (z, 0))]
    sizes = [48, 64, 80, 1]
    assert driver.parameters("16Q i i q q 16Q i i q q Q Q") == [maps[0], *sizes, maps[1], *sizes, 0, 0]


@pytest.mark.parametrize("call", ["cuLaunchKernelEx", "cuTensorMapEncodeTiled"])
def test_driver_errors_are_raised_and_not_cached(driver, call):
    launch, x = tile_site(), torch.zeros(32, 64)
    fail_call(driver.library, call)
    for _ in range(2):
        with pytest.raises(DriverError, match=rf"{call} failed with CUDA_ERROR_OF_THE_MOCK \(999\) .*`tile_kernel`"):
            launch(x, x, 32, 64)
    fail_call(driver.library, "")
    launch(x, x, 32, 64)


def test_missing_driver_is_an_error():
    with pytest.raises(DriverError, match="cannot load the CUDA driver"):
        extension.load_launcher("libno_such_driver.so", None)


def test_misaligned_descriptor_raises_as_in_eager(driver):
    launch, x = tile_site(), torch.zeros(33 * 64)
    launch(x, x, 32, 64)
    with pytest.raises(AssertionError, match="16-byte aligned"):
        launch(x[1:], x, 32, 64)


@pytest.mark.parametrize(("before", "during", "after"), contexts(DEVICE).values(), ids=contexts(DEVICE))
def test_launch_runs_in_a_context_of_its_device(driver, before, during, after):
    driver.handle("context").value = before
    tile_site()(torch.zeros(32, 64), torch.zeros(32, 64), 32, 64)
    assert (driver.handle("context_of_launch").value, driver.handle("context").value) == (during, after)


@pytest.mark.parametrize(
    ("option", "value", "x", "attributes"),
    [
        ("num_ctas", 2, 8, [2, 0, 0]),
        ("launch_cooperative_grid", True, 4, [1, 1, 0]),
        ("launch_pdl", True, 4, [1, 0, 1]),
    ],
)
def test_launch_attributes(driver, option, value, x, attributes):
    number_site(**{option: value})(torch.zeros(8), 5, 4)
    assert driver.geometry() == [x, 2, 3, 128, 0, *attributes]


def test_a_conversion_goes_through_triton(driver):
    @triton.jit
    def kernel(out, number: tl.float16):
        tl.store(out, number)

    parameters, operands = {"out": Pointer("float32"), "number": Scalar()}, {"out": Slot(0), "number": Slot(1)}
    make_call_site(kernel, parameters, "ts", operands)(torch.zeros(8), 0.5)
    assert (driver.int("launches").value, [each.operands["number"] for each in driver.handed_to_triton]) == (0, [0.5])


def test_a_tensor_for_an_integer_parameter_goes_through_triton(driver):
    @triton.jit
    def kernel(out, number: tl.int64):
        tl.store(out, number)

    parameters, operands = {"out": Pointer("float32"), "number": Pointer("int64")}, {"out": Slot(0), "number": Slot(1)}
    make_call_site(kernel, parameters, "tt", operands)(torch.zeros(8), torch.tensor(3))
    assert (driver.int("launches").value, len(driver.handed_to_triton)) == (0, 1)


def test_a_call_site_forgets_its_oldest_entry(driver, monkeypatch):
    monkeypatch.setattr(dispatch_cache, "MAX_ENTRIES", 2)
    launch, x = number_site(), torch.zeros(8)
    for number in (1, 2, 16, 2, 16, 1):
        launch(x, number, 1)
    assert len(driver.binaries) == 4


def test_other_vendors_go_through_triton(driver, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    number_site()(torch.zeros(8), 5, 4)
    assert (len(driver.handed_to_triton), driver.binaries) == (1, [])


def test_launches_leak_no_references(driver):
    launch, x, number = number_site(), torch.zeros(8), 2**40
    before = sys.getrefcount(x), sys.getrefcount(number)
    for _ in range(10):
        launch(x, number, 1)
        launch(x, 1, 1)
    assert (sys.getrefcount(x), sys.getrefcount(number)) == before
    with pytest.raises(TypeError):
        launch(x)
