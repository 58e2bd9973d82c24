"""The programs in conformance/, each run eagerly and compiled."""

import contextvars
import dataclasses
import importlib
from pathlib import Path

import pytest
import torch
from _kit import Case
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("plugin")


TOPICS = sorted(path.stem for path in (Path(__file__).parents[1] / "common/conformance").glob("[!_]*.py"))
CASES = {
    f"{topic}.{name}": value
    for topic in TOPICS
    for name, value in vars(importlib.import_module(topic)).items()
    if isinstance(value, Case)
}

# Marked as needing CUDA for faults of Triton's interpreter that the plugin fixes.
RUN_ON_CPU_TOO = {
    "basics.grid_list",
    "basics.imported_builtins",
    "basics.kernel_factory",
    "descriptors.atomic_reduce",
    "field.float_carried_through_loop",
    "integration.triton_op",
    "integration.triton_op_mutating",
}


def leaves(value):
    if isinstance(value, TensorDescriptor):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def observe(fn, factories):
    """Outputs, gradients and the inputs' whole storages, for each call."""
    seen = []
    for index, factory in enumerate(factories):
        torch.manual_seed(index)
        inputs = factory()
        outputs = leaves(fn(*inputs))
        if roots := [each for each in outputs if torch.is_tensor(each) and each.requires_grad]:
            torch.autograd.backward(roots, [torch.randint(1, 5, each.shape).to(each) for each in roots])
        for tensor in filter(torch.is_tensor, leaves(inputs)):
            outputs += [tensor.detach().new_empty(0).set_(tensor.untyped_storage()), tensor.grad]
        seen += [each.detach().double().cpu() if torch.is_tensor(each) else each for each in outputs]
    return [each.clone() if torch.is_tensor(each) else repr(each) for each in seen]


def check(name, device, backend):
    case = CASES[name]
    expected = contextvars.copy_context().run(lambda: observe(*case.build(device)))
    fn, factories = case.build(device)
    options = {"backend": backend, "dynamic": case.dynamic, "mode": case.mode if backend == "inductor" else None}
    stats = torch._dynamo.utils.counters["stats"]
    stats.clear()
    kernel_side_table.reset_table()
    actual = observe(torch.compile(fn, fullgraph=case.fullgraph, **options), factories)
    for got, want in zip(actual, expected, strict=True):
        if torch.is_tensor(want):
            torch.testing.assert_close(got, want, rtol=case.tol, atol=case.tol, equal_nan=True)
        else:
            assert got == want
    assert not kernel_side_table.id_to_kernel
    if case.max_compiles:
        assert stats["unique_graphs"] <= case.max_compiles


@pytest.mark.parametrize("name", CASES)
def test_case(name, device, functional_backend):
    if reason := CASES[name].skip_reason("cuda" if name in RUN_ON_CPU_TOO else device):
        pytest.skip(reason)
    contextvars.copy_context().run(check, name, device, functional_backend)  # cases set Triton's allocator
