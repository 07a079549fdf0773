"""A linear layer. Its op picks the GEMM's layout from the strides, so the same op computes both gradients."""

from typing import Any, Literal

import torch
from torch import Tensor

from ._library import Op, define, refuse_second_derivatives
from ._native import GemmLayout
from ._tensors import (
    FLOATS,
    Matrix,
    autocast,
    check_floats,
    check_weight,
    device_of,
    is_transposed,
    matrix,
    optional_matrix,
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Literal["gelu"] | None = None) -> Tensor:
    """`activation(x @ weight.T + bias)` in one kernel, for a weight of `[out, in]`. The GELU is the exact one."""
    x = autocast(x)
    weight = autocast(weight)
    bias = None if bias is None else autocast(bias)
    if activation is None:
        y: Tensor = linear_op(x, weight, bias)
    elif activation == "gelu":
        needs_gradient = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        y, _ = _linear_gelu_op(x, weight, bias, torch.is_grad_enabled() and needs_gradient)
    else:
        raise NotImplementedError(f'linear does not support the activation {activation!r}: use "gelu" or None')
    return y


def weight_operand(weight: Tensor, *, transposed: bool) -> tuple[GemmLayout, Matrix]:
    """The layout that computes `x @ weight.mT`, and the weight as that layout reads it."""
    return (GemmLayout.InputGradient, matrix(weight.mT)) if transposed else (GemmLayout.Forward, matrix(weight))


def _operands(x: Tensor, weight: Tensor) -> tuple[GemmLayout, Matrix, Matrix]:
    transposed = is_transposed(weight)
    layout, b = weight_operand(weight, transposed=transposed)
    if transposed and x.dim() == 2 and is_transposed(x):
        return GemmLayout.WeightGradient, matrix(x.mT), b
    return layout, matrix(x), b


def linear_into(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    device_of(x).linear(*_operands(x, weight), matrix(out), optional_matrix(bias))
    return out


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_floats("linear", x, weight, bias)
    check_weight("linear", x, weight)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear takes a bias of [{weight.shape[0]}], but got {list(bias.shape)}")
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_into(x, weight, _allocate(x, weight, bias), bias)


def _allocate_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Tensor, Tensor]:
    """The result, and GELU's argument if the backward pass will need it."""
    y = _allocate(x, weight, bias)
    return y, torch.empty_like(y) if keep else y.new_empty(0)


def _run_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Tensor, Tensor]:
    y, before = _allocate_gelu(x, weight, bias, keep)
    kept = matrix(before) if keep else None
    device_of(x).linear(*_operands(x, weight), matrix(y), optional_matrix(bias), gelu=True, before_gelu=kept)
    return y, before


def _tokens(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`dy.T @ x`, laid out as the weight is, so that autograd need not copy it."""
    dy = _tokens(dy).mT
    x = _tokens(x).mT
    transposed = is_transposed(weight)
    a, b = (x, dy) if transposed else (dy, x)
    dw: Tensor = linear_op(a, b, None) if a.dtype in FLOATS else a @ b.mT
    return dw.mT if transposed else dw


def _gradients(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
    return (
        linear_op(dy, weight.mT, None) if ctx.needs_input_grad[0] else None,
        weight_gradient(dy, x, weight) if ctx.needs_input_grad[1] else None,
        _tokens(dy).sum(0) if ctx.needs_input_grad[2] else None,
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, run: Op) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return run(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *_gradients(ctx, dy, *ctx.saved_tensors), None


class _LinearGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, run: Op) -> Any:
        y, before = run(x, weight, bias, keep)
        ctx.mark_non_differentiable(before)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, before)
        return y, before

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> Any:
        refuse_second_derivatives("linear with GELU")
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        x, weight, before = ctx.saved_tensors
        return *_gradients(ctx, torch.ops.aten.gelu_backward(dy, before), x, weight), None, None


linear_op = define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", real=_run, fake=_allocate, autograd=_Linear.apply
)
_linear_gelu_op = define(
    "linear_gelu(Tensor x, Tensor weight, Tensor? bias, bool keep) -> (Tensor, Tensor)",
    real=_run_gelu,
    fake=_allocate_gelu,
    autograd=_LinearGelu.apply,
)
