"""A linear layer for each expert, in one grouped GEMM."""

from typing import Any

import torch
from torch import Tensor

from ._library import Op, define, refuse_second_derivatives
from ._linear import weight_operand
from ._native import GemmLayout
from ._tensors import Matrix, autocast, check_floats, check_integers, device_of, is_transposed, matrix, signed_column


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Multiplies each expert's tokens by its own weight, without synchronising with the GPU.

    `x` is `[tokens, in]`, sorted by expert, and `weight` is `[experts, out, in]`. `counts` has each expert's number of
    tokens, on their device, and any may be 0. Tokens after the last expert's get zeros.
    """
    y: Tensor = _forward_op(autocast(x), autocast(weight), counts)
    return y


def _multiply(layout: GemmLayout, a: Tensor, b: Matrix, counts: Tensor, out: Tensor) -> Tensor:
    tokens = a.shape[0]
    if not a.is_cuda and (counts.min() < 0 or counts.sum() > tokens):
        raise ValueError(f"counts must be at least 0 and sum to at most the {tokens} tokens, but are {counts.tolist()}")
    # On a GPU the counts are not checked, since that would synchronise. They are clamped to the tokens instead.
    device_of(a).experts(layout, matrix(a), b, matrix(out), signed_column(counts))
    return out


def _allocate(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    check_floats("grouped_linear", x, weight)
    check_integers("counts", counts, x)
    matches = x.dim() == 2 and weight.dim() == 3 and x.shape[1] == weight.shape[2] and counts.shape == weight.shape[:1]
    if not matches or weight.shape[0] == 0:
        raise ValueError(
            "grouped_linear takes x of [tokens, in], a weight of [experts, out, in] and counts of [experts], with at "
            f"least one expert, but got {list(x.shape)}, {list(weight.shape)} and {list(counts.shape)}"
        )
    return x.new_empty((x.shape[0], weight.shape[1]))


def _run(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    y = _allocate(x, weight, counts)
    layout, b = weight_operand(weight, transposed=is_transposed(weight))
    return _multiply(layout, x, b, counts, y)


def _allocate_weight_gradient(dy: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    check_floats("grouped_linear's backward pass", dy, x)
    check_integers("counts", counts, x)
    return x.new_empty((counts.shape[0], dy.shape[1], x.shape[1]))


def _run_weight_gradient(dy: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    dw = _allocate_weight_gradient(dy, x, counts)
    return _multiply(GemmLayout.WeightGradient, dy, matrix(x), counts, dw)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor, run: Op) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, counts)
        return run(x, weight, counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivatives("grouped_linear")
        x, weight, counts = ctx.saved_tensors
        dx = _forward_op(dy, weight.mT, counts) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None, None, None
        dw = _weight_gradient_op(x, dy, counts).mT if is_transposed(weight) else _weight_gradient_op(dy, x, counts)
        return dx, dw, None, None


_forward_op = define(
    "grouped_linear(Tensor x, Tensor weight, Tensor counts) -> Tensor",
    real=_run,
    fake=_allocate,
    autograd=_GroupedLinear.apply,
)
_weight_gradient_op = define(
    "grouped_linear_weight_gradient(Tensor dy, Tensor x, Tensor counts) -> Tensor",
    real=_run_weight_gradient,
    fake=_allocate_weight_gradient,
)
