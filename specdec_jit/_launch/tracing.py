"""Tells whether torch is recording a call, which it cannot do if the call goes straight to C++."""

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_is_in_jit_trace = torch._C._is_tracing


def is_traced() -> bool:
    """True under torch.compile, torch.export, make_fx and FakeTensorMode."""
    if torch.compiler.is_compiling():
        return True
    if _is_in_jit_trace():
        raise RuntimeError("torch.jit.trace cannot record specdec_jit's ops: use torch.export")
    if not is_in_torch_dispatch_mode():
        return False
    # Importing these takes long, and whoever entered such a mode has done it already.
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None
