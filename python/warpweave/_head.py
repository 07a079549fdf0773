"""A language model's head with its loss.

The forward pass computes the gradients too, while each chunk of logits is at hand. The backward pass only scales them.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from ._library import define, refuse_second_derivatives
from ._tensors import autocast, check_floats, check_integers, check_weight, column, device_of, matrix, signed_column


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int = -100, reduction: Literal["mean", "sum"] = "mean"
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, labels)` in float32, with only a chunk of the logits in memory at a time.

    `hidden` is `[..., width]`, `weight` is `[vocabulary, width]` and `labels` is `[...]`, already shifted. If every
    label is ignored, the loss and the gradients are 0.
    """
    if reduction not in ("mean", "sum"):
        raise NotImplementedError(
            f'linear_cross_entropy does not support reduction={reduction!r}: use "mean" or "sum". Its gradients are '
            "summed over the tokens before the backward pass could give each token a weight."
        )
    wants_dx = torch.is_grad_enabled() and hidden.requires_grad
    wants_dw = torch.is_grad_enabled() and weight.requires_grad
    loss: Tensor = _op(autocast(hidden), autocast(weight), labels, ignore_index, reduction, wants_dx, wants_dw)[0]
    return loss


def _allocate(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str, wants_dx: bool, wants_dw: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss and the two gradients, each empty unless it is wanted. The weight's is summed over chunks in float32."""
    check_floats("linear_cross_entropy", hidden, weight)
    check_weight("linear_cross_entropy", hidden, weight)
    check_integers("labels", labels, hidden)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must be {list(hidden.shape[:-1])}, one for each token, but are {list(labels.shape)}")
    return (
        hidden.new_empty((), dtype=torch.float32),
        hidden.new_empty(hidden.shape if wants_dx else (0,)),
        weight.new_empty(weight.shape if wants_dw else (0,), dtype=torch.float32),
    )


def _run(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str, wants_dx: bool, wants_dw: bool
) -> tuple[Tensor, Tensor, Tensor]:
    loss, dx, dw = _allocate(hidden, weight, labels, ignore_index, reduction, wants_dx, wants_dw)
    vocabulary = weight.shape[0]
    # On a GPU the labels are not checked, since that would synchronise. There a wrong label gives an infinite loss.
    if not hidden.is_cuda:
        wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= vocabulary))]
        if wrong.numel():
            raise IndexError(f"the label {int(wrong[0])} is outside the vocabulary of {vocabulary} tokens")
    device_of(hidden).linear_cross_entropy(
        matrix(hidden),
        matrix(weight),
        signed_column(labels),
        ignore_index,
        reduction == "mean",
        column(loss),
        matrix(dx) if wants_dx else None,
        matrix(dw) if wants_dw else None,
    )
    return loss, dx, dw


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *arguments, run = inputs
        loss, dx, dw = run(*arguments)
        ctx.mark_non_differentiable(dx, dw)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(dx, dw)
        return loss, dx, dw

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor | None, *_: None) -> Any:
        refuse_second_derivatives("linear_cross_entropy")
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        dx, dw = ctx.saved_tensors
        for index, gradient in enumerate((dx, dw)):
            if d_loss is not None and ctx.needs_input_grad[index]:
                # Unlike a scalar, a 1-D d_loss promotes the multiplication to float32. With `out` the result is rounded
                # once, and no float32 copy is made.
                gradients[index] = torch.mul(gradient, d_loss[None], out=dx.new_empty(gradient.shape))
        return tuple(gradients)


_op = define(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor labels, int ignore_index, str reduction, bool wants_dx,"
    " bool wants_dw) -> (Tensor, Tensor, Tensor)",
    real=_run,
    fake=_allocate,
    autograd=_LinearCrossEntropy.apply,
)
