"""Builds all C++ kernels of a graph at once, with Inductor's own flags.

Inductor runs the compiler for each kernel, and every launch begins a new kernel. That takes seconds for each pair.
"""

import ctypes

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

from torch_triton_hop.utils import patching

_SCALARS = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double, "bool": ctypes.c_bool}


class _Libraries(CppCodeCache):
    """Plain libraries, with the precompiled header that Inductor's own kernels get."""

    _get_uncompiled_header = CppPythonBindingsCodeCache._get_uncompiled_header


class _Builds:
    def __init__(self):
        self._waiting, self._built = {}, {}  # by source

    def add(self, types, source):
        if source not in self._built:
            self._waiting[source] = types
        return lambda *args: self._function(source)(
            *(each.data_ptr() if torch.is_tensor(each) else each for each in args)
        )

    def _function(self, source):
        if source not in self._built:
            self._build()
        return self._built[source]

    def _build(self):
        text = "".join(f"#define kernel kernel_{i}\n{each}\n#undef kernel\n" for i, each in enumerate(self._waiting))
        library = _Libraries.load(text)
        for i, (source, types) in enumerate(self._waiting.items()):
            function = self._built[source] = library[f"kernel_{i}"]
            function.restype = None
            function.argtypes = [ctypes.c_void_p if "*" in each else _SCALARS[each.split()[-1]] for each in types]
        self._waiting.clear()


def merged():
    """Until the end of the block, the first call of a kernel builds all that have been defined."""
    builds = _Builds()
    return patching.replace(AsyncCompile, "cpp_pybinding", lambda _, types, source: builds.add(types, source))
