"""Whether PyTorch's profiler is on, for code that asks at each launch."""

import functools

import torch.autograd.profiler

is_profiling = functools.partial(vars(torch.autograd.profiler).__getitem__, "_is_profiler_enabled")
