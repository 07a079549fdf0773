"""The fused operations, with the names and arguments that they have in xformers."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import _fp8_ops as fp8_ops
from . import _fused_ops as ops
from ._fused_ops import Link
from ._tensors import autocast

# One tensor, or a list of them. Weights, `out` and results are all of the same kind.
Tensors = TypeVar("Tensors", Tensor, list[Tensor])

_DEFAULT_TIMEOUT_S = 3600


def fused_allgather_and_linear(
    scattered_input: Tensor,
    weight: Tensors,
    *,
    group: ProcessGroup,
    out: Tensors | None = None,
    timeout_s: float = _DEFAULT_TIMEOUT_S,
    scale_scattered_input: Tensor | None = None,
    scale_weight: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
    **private: bool,
) -> Tensors:
    """Gathers the ranks' inputs along the first dimension, and multiplies them by each weight of `[out, in]`."""
    link = _link(group, _form(**private), timeout_s)
    x, weights, scales = _operands(scattered_input, weight, scale_scattered_input, scale_weight)
    _check_out_dtype(x, out_dtype, out)
    if out is None and scales is None:
        results: list[Tensor] = ops.all_gather_linear(x, weights, *link)[1:]
    else:
        if out is None:
            outs = _new_outs(x, ops.gather_shapes(x, weights, link.size, fp8_ops.FP8)[1:])
        else:
            outs = _outs(out, x, weights)
        if scales is None:
            ops.all_gather_linear_out(x, weights, outs, *link)
        else:
            fp8_ops.all_gather_linear_fp8(x, scale_scattered_input, weights, scales, outs, *link)
        results = [each.flatten(0, 1) if each.dim() > x.dim() else each for each in outs]
    if isinstance(weight, Tensor):
        return results[0]
    return results


def fused_linear_and_reducescatter(
    gathered_input: Tensor,
    weight: Tensors,
    *,
    group: ProcessGroup,
    out: Tensors | None = None,
    timeout_s: float = _DEFAULT_TIMEOUT_S,
    scale_gathered_input: Tensor | None = None,
    scale_weight: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
    **private: bool,
) -> Tensors:
    """Multiplies by each weight of `[out, in]`, sums over the ranks, and gives each its part of the first dimension."""
    link = _link(group, _form(**private), timeout_s)
    x, weights, scales = _operands(gathered_input, weight, scale_gathered_input, scale_weight)
    _check_out_dtype(x, out_dtype, out)
    if out is not None:
        results = _outs(out, x, weights)
    elif scales is not None:
        results = _new_outs(x, [ops.scatter_shape(x, each, link.size, fp8_ops.FP8) for each in weights])
    else:
        results = [ops.linear_reduce_scatter(x, each, *link) for each in weights]
    if scales is not None:
        for each, scale, result in zip(weights, scales, results, strict=True):
            fp8_ops.linear_reduce_scatter_fp8(x, scale_gathered_input, each, scale, result, *link)
    elif out is not None:
        for each, result in zip(weights, results, strict=True):
            ops.linear_reduce_scatter_out(x, each, result, *link)
    if isinstance(weight, Tensor):
        return results[0]
    return results


def sequence_parallel_leading_matmul(
    x: Tensor, ws: Sequence[Tensor], *, fuse: bool, process_group: ProcessGroup
) -> list[Tensor]:
    """`[all_gather(x) @ w for w in ws]`, for weights of `[in, out]`. `fuse=False` uses the group's own collectives."""
    link = _link(process_group, "fused" if fuse else "unfused", _DEFAULT_TIMEOUT_S)
    results: list[Tensor] = ops.all_gather_linear(autocast(x), [_out_by_in(x, w) for w in _listed(ws)], *link)[1:]
    return results


def sequence_parallel_trailing_matmul(x: Tensor, w: Tensor, *, fuse: bool, process_group: ProcessGroup) -> Tensor:
    """`reduce_scatter(x @ w)`, for a weight of `[in, out]`. `fuse=False` uses the group's own collectives."""
    link = _link(process_group, "fused" if fuse else "unfused", _DEFAULT_TIMEOUT_S)
    result: Tensor = ops.linear_reduce_scatter(autocast(x), _out_by_in(x, w), *link)
    return result


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _out_by_in(x: Tensor, w: Tensor) -> Tensor:
    if w.dim() != 2 or x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"the input must be [..., in] and a weight [in, out], but got {list(x.shape)} and {list(w.shape)}"
        )
    return autocast(w).mT


def _link(group: ProcessGroup, form: str, timeout_s: float) -> Link:
    if group is None or isinstance(group, int):
        raise ValueError(
            "the group must be a process group that this rank is in, such as torch.distributed.group.WORLD"
        )
    if not timeout_s > 0:
        raise ValueError(f"timeout_s must be above 0, and is {timeout_s}")
    return Link(group.group_name, group.size(), form, timeout_s)


def _form(*, _wait: bool = True, _memcpy: bool = True) -> str:
    """`Link.form` for the two private switches of xformers' benchmark."""
    if not _memcpy:
        return "no copies"
    return "fused" if _wait else "no waits"


def _operands(
    x: Tensor, weight: Tensor | Sequence[Tensor], x_scale: Tensor | None, weight_scale: Tensor | Sequence[Tensor] | None
) -> tuple[Tensor, list[Tensor], list[Tensor] | None]:
    """The input, the weights and, in FP8, the weights' scales."""
    weights = _listed(weight)
    is_fp8 = x.dtype in fp8_ops.FP8
    if x_scale is None and weight_scale is None and not is_fp8:
        return autocast(x), [autocast(each) for each in weights], None
    if x_scale is None or weight_scale is None or not is_fp8:
        raise TypeError(f"torch.float8_e4m3fn needs both kinds of scales, and other types none: the input is {x.dtype}")
    scales = _listed(weight_scale)
    if len(scales) != len(weights):
        raise ValueError(f"there are {len(weights)} weights, but `scale_weight` has {len(scales)} tensors")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, x_scale, *weights, *scales)):
        raise RuntimeError("FP8 has no backward pass, but an argument requires a gradient: detach it")
    return x, weights, scales


def _check_out_dtype(x: Tensor, out_dtype: torch.dtype | None, out: object) -> None:
    if x.dtype not in fp8_ops.FP8:
        if out_dtype not in (None, x.dtype):
            raise NotImplementedError(f"without FP8, out_dtype can only be the input's {x.dtype}, and is {out_dtype}")
    elif out_dtype != torch.bfloat16 and (out_dtype is not None or out is None):
        raise NotImplementedError(f"with FP8, out_dtype must be torch.bfloat16, and is {out_dtype}")


def _new_outs(x: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Allocates the results of FP8 GEMMs, which are bfloat16."""
    return [x.new_empty(shape, dtype=torch.bfloat16) for shape in shapes]


def _outs(out: Tensor | Sequence[Tensor], x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    outs = _listed(out)
    if len(outs) != len(weights):
        raise ValueError(f"there are {len(weights)} weights, but `out` has {len(outs)} tensors")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights, *outs)):
        raise RuntimeError("`out` has no backward pass, but an argument requires a gradient: leave `out` out")
    return outs
