"""Defines the custom ops, in `torch.ops.warpweave`.

Each op has a function that checks its arguments and allocates its results. That is its fake implementation, for
tracing. The real implementation starts by calling it, so the two agree on errors, shapes and strides.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

Op = Callable[..., Any]

_LIBRARY = torch.library.Library("warpweave", "DEF")


def define(schema: str, *, real: Op, fake: Op, autograd: Op | None = None) -> Op:
    """Registers an op, and returns it.

    `autograd` applies a `torch.autograd.Function` to the op's arguments and, after them, a function that runs the op.
    `torch.library.register_autograd` would cost the host 10 to 30 us more for each call.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: Op = getattr(torch.ops.warpweave, name).default
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpweave::{name}", fake, lib=_LIBRARY)

    def dispatch_below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    if autograd is not None:

        def record(keys: Any, *arguments: Any) -> Any:
            return autograd(*arguments, real if _real_form_is_next(keys.raw_repr()) else dispatch_below_autograd)

        _LIBRARY.impl(name, record, "Autograd", with_keyset=True)
    return op


@functools.cache
def _real_form_is_next(keys: int) -> bool:
    """Whether nothing, such as a tracer or a tensor subclass, lies between autograd and the device."""
    remaining = torch._C.DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    return remaining.highestPriorityTypeId() in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def refuse_second_derivatives(name: str) -> None:
    """Raises under `create_graph=True`. Each backward pass that autograd cannot differentiate calls it first."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{name} has no second derivatives, so it does not support create_graph=True")
