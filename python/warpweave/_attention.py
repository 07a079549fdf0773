"""Causal attention, with a bitwise deterministic backward pass."""

from typing import Any

import torch
from torch import Tensor

from ._library import Op, define, refuse_second_derivatives
from ._tensors import Matrix, autocast, check_floats, check_integers, column, device_of, matrix

_MAX_WIDTH = 128


def attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, scale: float | None = None) -> Tensor:
    """Causal attention on `[batch, length, heads, width]`, or on packed documents of `[tokens, heads, width]`.

    `k` and `v` may have fewer heads than `q`. `cu_seqlens` has each packed document's first token and then the end of
    the last, on the same device. Tokens in no document get outputs and gradients of 0. The scale of the scores is
    `1 / sqrt(width)` unless it is given.
    """
    out: Tensor = _forward_op(autocast(q), autocast(k), autocast(v), cu_seqlens, scale)[0]
    return out


def _check(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> None:
    check_floats("attention", q, k, v)
    shape = q.shape
    kv_shape = k.shape
    if len(shape) not in (3, 4) or kv_shape != v.shape or kv_shape[:-2] != shape[:-2] or kv_shape[-1] != shape[-1]:
        raise ValueError(
            "attention takes [batch, length, heads, width] or [tokens, heads, width], where only q's number of heads "
            f"may differ, but got {list(shape)}, {list(kv_shape)} and {list(v.shape)}"
        )
    if not 1 <= shape[-1] <= _MAX_WIDTH:
        raise NotImplementedError(f"attention supports heads of width 1 to {_MAX_WIDTH}, and not {shape[-1]}")
    if cu_seqlens is not None:
        check_integers("cu_seqlens", cu_seqlens, q)
        if len(shape) != 3 or cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
            raise ValueError(
                "cu_seqlens must be [documents + 1], and goes with q of [tokens, heads, width], "
                f"but got {list(cu_seqlens.shape)} and {list(shape)}"
            )


def _bounds(q: Tensor, cu_seqlens: Tensor) -> Matrix:
    # On a GPU the bounds are not checked, since that would synchronise. Wrong bounds cause no out-of-range access.
    if not q.is_cuda and (cu_seqlens[0] < 0 or cu_seqlens[-1] > q.shape[0] or (cu_seqlens.diff() < 0).any()):
        raise ValueError(f"cu_seqlens must rise from 0 or more to at most {q.shape[0]}, but is {cu_seqlens.tolist()}")
    return column(cu_seqlens.int())


def _operands(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, scale: float | None, out: Tensor, log_sums: Tensor
) -> tuple[Matrix, Matrix, Matrix, Matrix | None, int, int, float, Matrix, Matrix]:
    shape = q.shape
    width = shape[-1]
    batch = shape[0] if len(shape) == 4 else 1
    scale = width**-0.5 if scale is None else scale
    bounds = None if cu_seqlens is None else _bounds(q, cu_seqlens)
    return matrix(q, 2), matrix(k, 2), matrix(v, 2), bounds, batch, width, scale, matrix(out, 2), column(log_sums)


def _allocate(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, scale: float | None) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's denominator, by head and then by token."""
    _check(q, k, v, cu_seqlens)
    shape = q.shape
    return q.new_empty(*shape), q.new_empty(shape[-2], *shape[:-2], dtype=torch.float32)


def _run(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, scale: float | None) -> tuple[Tensor, Tensor]:
    out, log_sums = _allocate(q, k, v, cu_seqlens, scale)
    device_of(q).attention(_operands(q, k, v, cu_seqlens, scale, out, log_sums))
    return out, log_sums


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    _: float | None,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(q, k, v, cu_seqlens)
    check_floats("attention's backward pass", q, out, d_out)
    if log_sums.device != q.device:
        raise ValueError(f"the log-sums must be on {q.device}, and not on {log_sums.device}")
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)


def _run_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    scale: float | None,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _allocate_gradients(q, k, v, cu_seqlens, scale, out, log_sums, d_out)
    operands = _operands(q, k, v, cu_seqlens, scale, out, log_sums)
    device_of(q).attention_backward(operands, matrix(d_out, 2), [matrix(gradient, 2) for gradient in gradients])
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, scale: float | None, run: Op
    ) -> Any:
        out, log_sums = run(q, k, v, cu_seqlens, scale)
        ctx.mark_non_differentiable(log_sums)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, cu_seqlens, out, log_sums)
        ctx.scale = scale
        return out, log_sums

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, _: None) -> Any:
        refuse_second_derivatives("attention")
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        q, k, v, cu_seqlens, out, log_sums = ctx.saved_tensors
        return *_backward_op(q, k, v, cu_seqlens, ctx.scale, out, log_sums, d_out), None, None, None


_forward_op = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, float? scale) -> (Tensor, Tensor)",
    real=_run,
    fake=_allocate,
    autograd=_Attention.apply,
)
_backward_op = define(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, float? scale, Tensor out, Tensor log_sums,"
    " Tensor d_out) -> (Tensor, Tensor, Tensor)",
    real=_run_gradients,
    fake=_allocate_gradients,
)
