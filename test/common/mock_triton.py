"""Gives Triton a Hopper that takes CPU tensors, so that the tests of launches on a GPU also run without one.

Triton specializes, compiles and caches as ever. Its own launch and the C launcher's both end in the interpreter.
"""

import contextlib
import ctypes
import itertools
import traceback
import weakref

import torch
from mock_gpu import ON_LAUNCH, fail_call, run_binary, run_on_device, set_on_launch
from triton.compiler import CompiledKernel
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from torch_triton_hop.capture import async_compile
from torch_triton_hop.compat.frames import never_compiled
from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.compat.triton_language import LANGUAGE_LOCK
from torch_triton_hop.fast import api as decorator
from torch_triton_hop.runtime import entry, scratch
from torch_triton_hop.runtime.launcher import extension
from torch_triton_hop.runtime.launcher.packing import NotCovered


class MockTriton:
    def __init__(self, path, monkeypatch):
        self.library, self.utils = ctypes.CDLL(str(path)), self
        self._binaries, self._callback = [], ON_LAUNCH(self._on_launch)
        fail_call(self.library, "")
        set_on_launch(self.library, self._callback)
        ctypes.c_ssize_t.in_dll(self.library, "context").value = 100
        module, initialize = extension.load_launcher(str(path), self.library), CompiledKernel.__init__

        def recording(binary, *args):
            initialize(binary, *args)
            binary.kernel = _Cubin(binary.kernel)
            self._binaries.append(weakref.ref(binary))
            binary.kernel.function = len(self._binaries)

        monkeypatch.setattr(CompiledKernel, "__init__", recording)
        monkeypatch.setattr(JITFunction, "_do_compile", _apart_from_the_interpreter(JITFunction._do_compile))
        monkeypatch.setattr(driver, "_active", self)
        monkeypatch.setattr(extension, "launcher", lambda: module)
        monkeypatch.setattr(decorator, "_has_nvidia_gpu", lambda: True)
        monkeypatch.setattr(async_compile, "_runs_on_gpu", lambda launch: True)
        monkeypatch.setattr(scratch, "current_accelerator", lambda: "cpu")
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        for name in ("make_call_site", "TunedLaunch"):
            make = getattr(entry, name)
            monkeypatch.setattr(entry, name, lambda launches, roles, gpu, make=make: make(launches, roles, 0))

    def close(self):
        for binary in filter(None, (each() for each in self._binaries)):
            binary.module = None  # or a later Triton would unload it

    @never_compiled
    def _on_launch(self, function, geometry, values):
        try:
            run_binary(self._binaries[function - 1](), geometry, values)
        except Exception:
            traceback.print_exc()
            return 719
        return 0

    # What Triton asks of a driver.

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 77

    def get_current_target(self):
        return HOPPER

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def get_benchmarker(self):
        timings = itertools.count(100, -1)  # the last config wins
        return lambda launch, quantiles: [launch(), next(timings)][1:]

    def load_binary(self, name, cubin, shared_bytes, device):
        self.library.cuFuncSetAttribute(ctypes.c_void_p(cubin.function), 8, shared_bytes)
        return 1, cubin.function, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, about, enter, leave, *args):
            if enter is not None:
                enter(about)
            run_on_device(source.fn, (x, y, z), args)
            if leave is not None:
                leave(about)

        return launch


def no_replay(*args):
    """In place of `make_replay`, it sends all that the C launcher does not take to `run_directly`."""
    raise NotCovered


def _apart_from_the_interpreter(function):
    def locked(*args):
        with LANGUAGE_LOCK:
            return function(*args)

    return locked


class _Cubin(bytes):
    function = None
