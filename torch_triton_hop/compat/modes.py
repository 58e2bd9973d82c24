"""Whether dispatch modes are on. Those of `make_fx(pre_dispatch=True)` are not on PyTorch's stack of modes."""

import torch
from torch._ops import mode_stack_state_for_pre_dispatch

_TRACING_KEYS = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional
_stack_length = torch._C._len_torch_dispatch_stack

# It starts with the mode of such a `make_fx`, or with None. All threads share it.
PRE_DISPATCH_MODES = vars(mode_stack_state_for_pre_dispatch())["_ModeStackStateForPreDispatch__infra_modes"]


def has_modes() -> bool:
    return _stack_length() > 0 or (PRE_DISPATCH_MODES[0] is not None and _is_pre_dispatch_thread())


def has_tracing_mode() -> bool:
    if _stack_length() > 0 and any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_KEYS):
        return True
    return PRE_DISPATCH_MODES[0] is not None and _is_pre_dispatch_thread()


def _is_pre_dispatch_thread() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
