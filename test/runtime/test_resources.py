"""The plugin's own ways to load a binary make the checks, and call the hooks, that Triton's does."""

import types

import pytest
import torch
import triton
from support import double, numbers
from triton.backends.compiler import GPUTarget

from torch_triton_hop.compat import triton_binary

pytestmark = pytest.mark.usefixtures("plugin")


def metadata(arch=100, **fields):
    plain = {"shared": 0, "global_scratch_size": 0, "profile_scratch_size": 0}
    return types.SimpleNamespace(target=GPUTarget("cuda", arch, 32), **{**plain, **fields})


@pytest.mark.parametrize(("arch", "columns"), [(100, 512), (107, 576)])
def test_tensor_memory_has_tritons_limit(arch, columns):
    triton_binary.check_resources(metadata(arch, tmem_size=columns), 1024)
    with pytest.raises(triton.OutOfResources, match="tensor memory"):
        triton_binary.check_resources(metadata(arch, tmem_size=columns + 32), 1024)


def test_a_package_cannot_initialize_nvshmem():
    needs = [metadata(extern_libs=[(name, "")]) for name in ("libdevice", "libnvshmem_device")]
    assert [triton_binary.missing_from_packages(each, 256) is None for each in needs] == [True, False]


@pytest.mark.once
def test_a_hook_sees_the_binary_load(device, launches):
    def hook(module, function, name, *_):
        loaded.append(name)

    loaded, x = [], numbers(device, 77, dtype=torch.float64)
    triton.knobs.runtime.kernel_load_end_hook.add(hook)
    try:
        assert torch.equal(torch.compile(double, fullgraph=True)(x), x * 2)
    finally:
        triton.knobs.runtime.kernel_load_end_hook.remove(hook)
    assert loaded == ["double_kernel"]
