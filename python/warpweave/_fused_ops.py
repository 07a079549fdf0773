"""The ops for all-gather + linear and linear + reduce-scatter. Each is the other's backward.

Weights are `[out, in]`, with any strides, and ranks divide the first dimension. An op's last four arguments are `Link`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._library import define, refuse_second_derivatives
from ._linear import linear_into, weight_gradient, weight_operand
from ._native import NativeGroup
from ._peers import group_named, peers_of
from ._tensors import FLOATS, check_alike, check_weight, device_of, is_transposed, matrix

# The most weights that one kernel multiplies by.
MAX_WEIGHTS = 4

_DTypes = Sequence[torch.dtype]
_UNSCALED = (*FLOATS, torch.float16, torch.float64)


class Link(NamedTuple):
    """How an op reaches the other ranks."""

    group: str
    size: int
    # "fused" or "unfused". A benchmark may ask for "no waits" or "no copies", which give wrong results.
    form: str
    timeout_s: float

    def connect(self, x: Tensor, weights: Sequence[Tensor], own: Tensor) -> NativeGroup | None:
        """The connection over peer memory, or None if the op must use the process group's collectives.

        `own` is this rank's input to an all-gather, or its output of a reduce-scatter.
        """
        if self.form == "unfused" or self.size == 1 or own.numel() == 0:
            return None
        cols = own.shape[-1]
        return peers_of(self.group).connect(x, weights, own.numel() // cols, cols)

    def options(self) -> tuple[float, bool, bool]:
        return self.timeout_s, self.form == "fused", self.form != "no copies"


LINK_SCHEMA = "str group, int size, str form, float timeout_s"


def _check(name: str, x: Tensor, weights: Sequence[Tensor], dtypes: _DTypes) -> None:
    if x.dim() < 2 or not weights:
        raise ValueError(f"{name} takes an input of two or more dimensions, and at least one weight")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} does not support {x.dtype}: use torch.bfloat16, or torch.float8_e4m3fn with scales")
    check_alike(name, x, *weights)
    for weight in weights:
        check_weight(name, x, weight)


def check_outs(name: str, like: Tensor, outs: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> None:
    check_alike(name, like, *outs)
    if [out.shape for out in outs] != shapes:
        raise ValueError(f"{name} needs `out` of {shapes}, but got {[tuple(out.shape) for out in outs]}")


def _multiply(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return linear_into(x, weight, out) if x.dtype in FLOATS else torch.matmul(x, weight.mT, out=out)


def writable(out: Tensor) -> Tensor:
    """`out` itself if a kernel can write to it, and otherwise a temporary that `finish_writing` copies into it."""
    return out if out.is_contiguous() and out.data_ptr() % 16 == 0 else out.new_empty(out.shape)


def finish_writing(out: Tensor, written: Tensor) -> None:
    if written is not out:
        out.copy_(written)
    torch.autograd.graph.increment_version(out)


def gather_shapes(
    x: Tensor, weights: Sequence[Tensor], size: int, dtypes: _DTypes = _UNSCALED
) -> list[tuple[int, ...]]:
    """The shape of the gathered input, and then that of each result."""
    _check("all-gather + linear", x, weights, dtypes)
    leading = (x.shape[0] * size, *x.shape[1:-1])
    return [(*leading, x.shape[-1]), *[(*leading, weight.shape[0]) for weight in weights]]


def _gather_into(x: Tensor, weights: Sequence[Tensor], gathered: Tensor, outs: Sequence[Tensor], link: Link) -> None:
    pairs = list(zip(weights, outs, strict=True))
    if native := link.connect(x, weights, x):
        transposed = is_transposed(weights[0])
        parts = []
        for weight, out in pairs[:MAX_WEIGHTS]:
            layout, b = weight_operand(weight, transposed=transposed)
            parts.append((b, matrix(out)))
        native.all_gather_linear(device_of(x), link.options(), layout, matrix(x), matrix(gathered), parts)
        del pairs[:MAX_WEIGHTS]
    elif x.numel():
        dist.all_gather_into_tensor(gathered, x.contiguous(), group=group_named(link.group))
    for weight, out in pairs:
        _multiply(gathered, weight, out)


def _allocate_gather(x: Tensor, weights: Sequence[Tensor], *link: Any) -> list[Tensor]:
    return [x.new_empty(*shape) for shape in gather_shapes(x, weights, Link(*link).size)]


def _run_gather(x: Tensor, weights: Sequence[Tensor], *link: Any) -> list[Tensor]:
    gathered, *outs = results = _allocate_gather(x, weights, *link)
    _gather_into(x, weights, gathered, outs, Link(*link))
    return results


def check_gather_outs(like: Tensor, outs: Sequence[Tensor], shapes: list[tuple[int, ...]], size: int) -> None:
    # xformers takes `out` as [ranks, tokens, ...] and returns [ranks * tokens, ...]. We accept either shape.
    if outs and outs[0].dim() > len(shapes[0]):
        shapes = [(size, shape[0] // size, *shape[1:]) for shape in shapes]
    check_outs("all-gather + linear", like, outs, shapes)


def _check_gather_out(x: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor], *link: Any) -> None:
    size = Link(*link).size
    check_gather_outs(x, outs, gather_shapes(x, weights, size)[1:], size)


def _run_gather_out(x: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor], *link: Any) -> None:
    _check_gather_out(x, weights, outs, *link)
    gathered_shape, *shapes = gather_shapes(x, weights, Link(*link).size)
    written = [writable(out) for out in outs]
    views = [out.view(shape) for out, shape in zip(written, shapes, strict=True)]
    _gather_into(x, weights, x.new_empty(gathered_shape), views, Link(*link))
    for out, result in zip(outs, written, strict=True):
        finish_writing(out, result)


def scatter_shape(x: Tensor, weight: Tensor, size: int, dtypes: _DTypes = _UNSCALED) -> tuple[int, ...]:
    _check("linear + reduce-scatter", x, [weight], dtypes)
    if x.shape[0] % size:
        raise ValueError(f"the input's first dimension is {x.shape[0]}, which {size} ranks cannot divide equally")
    return (x.shape[0] // size, *x.shape[1:-1], weight.shape[0])


def _scatter_into(x: Tensor, weight: Tensor, out: Tensor, link: Link) -> Tensor:
    if native := link.connect(x, [weight], out):
        layout, b = weight_operand(weight, transposed=is_transposed(weight))
        native.linear_reduce_scatter(device_of(x), link.options(), layout, matrix(x), b, matrix(out))
    elif out.numel():
        partials = _multiply(x, weight, x.new_empty((*x.shape[:-1], weight.shape[0])))
        dist.reduce_scatter_tensor(out, partials, group=group_named(link.group))
    return out


def _allocate_scatter(x: Tensor, weight: Tensor, *link: Any) -> Tensor:
    return x.new_empty(*scatter_shape(x, weight, Link(*link).size))


def _run_scatter(x: Tensor, weight: Tensor, *link: Any) -> Tensor:
    return _scatter_into(x, weight, _allocate_scatter(x, weight, *link), Link(*link))


def _check_scatter_out(x: Tensor, weight: Tensor, out: Tensor, *link: Any) -> None:
    check_outs("linear + reduce-scatter", x, [out], [scatter_shape(x, weight, Link(*link).size)])


def _run_scatter_out(x: Tensor, weight: Tensor, out: Tensor, *link: Any) -> None:
    _check_scatter_out(x, weight, out, *link)
    finish_writing(out, _scatter_into(x, weight, writable(out), Link(*link)))


class _AllGatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], x: Tensor, *weights: Tensor) -> Any:
        *link, run = rest
        gathered, *outs = run(x, weights, *link)
        ctx.mark_non_differentiable(gathered)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gathered if any(ctx.needs_input_grad[2:]) else None, *weights)
        ctx.link = link
        ctx.tokens = gathered.shape[:-1]
        return gathered, *outs

    @staticmethod
    def backward(ctx: Any, _: None, *given: Tensor | None) -> Any:
        refuse_second_derivatives("all-gather + linear")
        gathered, *weights = ctx.saved_tensors
        dx = None
        if ctx.needs_input_grad[1]:
            # Concatenating the weights makes this one reduce-scatter. An unused result gets a gradient of zeros,
            # because every rank must run the same collective.
            dys = [
                weight.new_zeros((*ctx.tokens, weight.shape[0])) if dy is None else dy
                for dy, weight in zip(given, weights, strict=True)
            ]
            dy, weight = (dys[0], weights[0]) if len(dys) == 1 else (torch.cat(dys, -1), torch.cat(weights))
            dx = linear_reduce_scatter(dy, weight.mT, *ctx.link)
        dws = [
            weight_gradient(dy, gathered, weight) if needed and dy is not None else None
            for dy, weight, needed in zip(given, weights, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, dx, *dws


class _LinearReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], x: Tensor, weight: Tensor) -> Any:
        *link, run = rest
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.link = link
        return run(x, weight, *link)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivatives("linear + reduce-scatter")
        x, weight = ctx.saved_tensors
        gathered, dx = all_gather_linear(dy, [weight.mT], *ctx.link)
        return None, dx, weight_gradient(gathered, x, weight) if ctx.needs_input_grad[2] else None


all_gather_linear = define(
    f"all_gather_linear(Tensor x, Tensor[] weights, {LINK_SCHEMA}) -> Tensor[]",
    real=_run_gather,
    fake=_allocate_gather,
    autograd=lambda x, weights, *rest: list(_AllGatherLinear.apply(rest, x, *weights)),
)
all_gather_linear_out = define(
    f"all_gather_linear_out(Tensor x, Tensor[] weights, Tensor(a!)[] outs, {LINK_SCHEMA}) -> ()",
    real=_run_gather_out,
    fake=_check_gather_out,
)
linear_reduce_scatter = define(
    f"linear_reduce_scatter(Tensor x, Tensor weight, {LINK_SCHEMA}) -> Tensor",
    real=_run_scatter,
    fake=_allocate_scatter,
    autograd=lambda x, weight, *rest: _LinearReduceScatter.apply(rest, x, weight),
)
linear_reduce_scatter_out = define(
    f"linear_reduce_scatter_out(Tensor x, Tensor weight, Tensor(a!) out, {LINK_SCHEMA}) -> ()",
    real=_run_scatter_out,
    fake=_check_scatter_out,
)
