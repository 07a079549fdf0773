"""The ops for all-gather + linear and linear + reduce-scatter in FP8, for the forward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _fused_ops as ops
from ._fused_ops import Link
from ._library import define
from ._native import fp8_row_layout
from ._peers import group_named
from ._tensors import Matrix, device_of, matrix

FP8 = (torch.float8_e4m3fn,)
# The side of a block of elements that share a scale.
_BLOCK = 128


def _input_scales(x: Tensor, scales: Tensor) -> Tensor:
    """An input's scales as a matrix, with a row for each of its rows or one for all."""
    _check_scales("the input", x, scales, [(*x.shape[:-1], 1), (*x.shape[:-1], math.ceil(x.shape[-1] / _BLOCK))])
    return scales.reshape(1, 1) if scales.numel() == 1 else scales.flatten(0, -2)


def _weight_scales(weight: Tensor, scales: Tensor) -> Tensor:
    if weight.shape[0] % 8 or weight.shape[1] % 16 or not weight.numel():
        raise ValueError(f"an FP8 weight must be [a multiple of 8, a multiple of 16], but got {list(weight.shape)}")
    _check_scales("a weight", weight, scales, [tuple(math.ceil(side / _BLOCK) for side in weight.shape)])
    return scales.reshape(1, 1) if scales.numel() == 1 else scales


def _check_scales(name: str, values: Tensor, scales: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if scales.dtype != torch.float32 or scales.device != values.device:
        raise TypeError(f"scales must be torch.float32 on {values.device}, but got {scales.dtype} on {scales.device}")
    if scales.numel() != 1 and scales.shape not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"the scales of {name} must be one number or {allowed}, but got {list(scales.shape)}")


def _operand(values: Tensor, scales: Tensor) -> tuple[Matrix, Matrix]:
    # `matrix` leaves rows alone if they are aligned to 8 elements, and FP8 needs 16.
    aligned = values.dim() == 2 and values.stride(0) % 16 == 0
    return matrix(values if aligned else values.contiguous()), matrix(scales)


def _like_results(x: Tensor) -> Tensor:
    """An empty tensor with the device and dtype that `out` must have."""
    return x.new_empty(0, dtype=torch.bfloat16)


def _check_gather(
    x: Tensor, x_scales: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor], outs: Sequence[Tensor], *link: Any
) -> None:
    size = Link(*link).size
    ops.check_gather_outs(_like_results(x), outs, ops.gather_shapes(x, weights, size, FP8)[1:], size)
    _input_scales(x, x_scales)
    for weight, weight_scales in zip(weights, scales, strict=True):
        _weight_scales(weight, weight_scales)


def _run_gather(
    x: Tensor, x_scales: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor], outs: Sequence[Tensor], *link: Any
) -> None:
    _check_gather(x, x_scales, weights, scales, outs, *link)
    connection = Link(*link)
    rows, cols = x.flatten(0, -2).shape
    first_scale, length = fp8_row_layout(cols)

    def values_and_scales(storage: Tensor) -> tuple[Tensor, Tensor]:
        return storage.view(x.dtype)[:, :cols], storage[:, first_scale : first_scale + math.ceil(cols / _BLOCK)]

    # Each row travels with its scales, so the ranks' scales may differ.
    own = x_scales.new_empty(rows, length)
    for part, source in zip(values_and_scales(own), (x.flatten(0, -2), _input_scales(x, x_scales)), strict=True):
        part.copy_(source)
    gathered = own.new_empty(rows * connection.size, length)
    written = [ops.writable(out) for out in outs]
    parts = [
        (_operand(weight, _weight_scales(weight, weight_scales)), matrix(out))
        for weight, weight_scales, out in zip(weights, scales, written, strict=True)
    ]
    if native := connection.connect(x, weights, own.view(torch.bfloat16)):
        fused = parts[: ops.MAX_WEIGHTS]
        native.all_gather_linear_fp8(device_of(x), connection.options(), matrix(own), matrix(gathered), cols, fused)
        del parts[: ops.MAX_WEIGHTS]
    elif rows:
        dist.all_gather_into_tensor(gathered, own, group=group_named(connection.group))
    for b, out_matrix in parts:
        device_of(x).linear_fp8(_operand(*values_and_scales(gathered)), b, out_matrix)
    for out, result in zip(outs, written, strict=True):
        ops.finish_writing(out, result)


def _check_scatter(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, out: Tensor, *link: Any) -> None:
    shape = ops.scatter_shape(x, weight, Link(*link).size, FP8)
    ops.check_outs("linear + reduce-scatter", _like_results(x), [out], [shape])
    _input_scales(x, x_scales)
    _weight_scales(weight, scales)


def _run_scatter(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, out: Tensor, *link: Any) -> None:
    _check_scatter(x, x_scales, weight, scales, out, *link)
    connection = Link(*link)
    a = _operand(x, _input_scales(x, x_scales))
    b = _operand(weight, _weight_scales(weight, scales))
    written = ops.writable(out)
    if native := connection.connect(x, [weight], written):
        native.linear_reduce_scatter_fp8(device_of(x), connection.options(), a, b, matrix(written))
    elif written.numel():
        partials = written.new_empty((*x.shape[:-1], weight.shape[0]))
        device_of(x).linear_fp8(a, b, matrix(partials))
        dist.reduce_scatter_tensor(written, partials, group=group_named(connection.group))
    ops.finish_writing(out, written)


all_gather_linear_fp8 = define(
    "all_gather_linear_fp8(Tensor x, Tensor x_scales, Tensor[] weights, Tensor[] scales, Tensor(a!)[] outs, "
    f"{ops.LINK_SCHEMA}) -> ()",
    real=_run_gather,
    fake=_check_gather,
)
linear_reduce_scatter_fp8 = define(
    "linear_reduce_scatter_fp8(Tensor x, Tensor x_scales, Tensor weight, Tensor scales, Tensor(a!) out, "
    f"{ops.LINK_SCHEMA}) -> ()",
    real=_run_scatter,
    fake=_check_scatter,
)
