"""Registers our attention with transformers, as `attn_implementation="warpweave"`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from ._attention import attention

_NAME = "warpweave"


class Documents(NamedTuple):
    """What a model passes to each layer in place of a mask. The batch is flattened into one packed sequence."""

    cu_seqlens: Tensor
    # The permutation that moves padding behind all documents, and its inverse. They are None without padding.
    order: Tensor | None
    inverse: Tensor | None


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="{_NAME}" does not support {what}')


def _can_read(tensor: Tensor) -> bool:
    """Whether the host may read a tensor's values, which it cannot while compiling or capturing a CUDA graph."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _document_starts(sees: Callable[..., Tensor], batch: int, length: int, device: torch.device) -> Tensor:
    """Finds where documents start, from transformers' mask function `sees(batch, head, query, key)`."""
    row = torch.arange(batch, device=device)[:, None]
    head = row.new_zeros(())
    token = torch.arange(length, device=device).expand(batch, length)
    starts = (token == 0) | ~sees(row, head, token, (token - 1).clamp(min=0))
    first = (token * starts).cummax(1).values
    is_causal = sees(row, head, token, first).all() & ~sees(row, head, token[:, :-1], token[:, 1:]).any()
    problem = "a mask that is not causal, or a sliding window that is shorter than a document"
    if not _can_read(is_causal):
        torch._assert_async(is_causal, f"Warpweave does not support {problem}")
    elif not is_causal:
        raise _unsupported(problem)
    return starts


def _mask(**arguments: Any) -> Documents | Tensor | None:
    if "q_length" not in arguments:
        raise _unsupported("this version of transformers: use 5.17 or later")
    length = arguments["q_length"]
    if length != arguments["kv_length"]:
        mask: Tensor | None = sdpa_mask(**arguments)
        return mask
    if arguments.get("use_vmap"):
        raise _unsupported("a custom mask function")
    sees = arguments["mask_function"]
    is_real = arguments["attention_mask"]
    if is_real is not None and _can_read(is_real) and is_real.all():
        is_real = None
    if is_real is None and sees is causal_mask_function:
        return None

    starts = _document_starts(sees, arguments["batch_size"], length, arguments["device"]).flatten()
    order = inverse = None
    if is_real is None:
        is_real = torch.ones_like(starts)
    else:
        is_real = is_real[:, -length:].flatten()
        order = (~is_real).argsort(stable=True)
        inverse = order.argsort()
    # With one bound for each token, the shape does not depend on the data. A repeated bound is an empty document.
    ends = is_real.cumsum(0)
    bounds = ((ends - is_real.long()) * starts).cummax(0).values
    return Documents(torch.cat([bounds, ends[-1:]]).int(), order, inverse)


@functools.cache
def _note_cached_decoding() -> None:
    warnings.warn("Warpweave's attention has no KV cache, so cached decoding uses PyTorch's", stacklevel=1)


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, width]`, and returns `[batch, length, heads, width]`."""
    for option in ("softcap", "s_aux", "position_bias", "head_mask"):
        if options.get(option) is not None:
            raise _unsupported(option)
    for option in ("dropout", "output_attentions"):
        if options.get(option):
            raise _unsupported(option)
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise _unsupported("attention that is not causal")
    length = query.shape[2]
    if length != key.shape[2]:
        if not torch.compiler.is_compiling():
            _note_cached_decoding()
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)[0], None

    qkv = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    scale = options.get("scaling")
    if attention_mask is None:
        if length > (options.get("sliding_window") or length):
            raise _unsupported("a sliding window that is shorter than a document")
        if options.get("cu_seq_lens_q") is None:
            return attention(qkv[0], qkv[1], qkv[2], scale=scale), None
        attention_mask = Documents(options["cu_seq_lens_q"], order=None, inverse=None)
    if not isinstance(attention_mask, Documents):
        raise _unsupported("a mask of four dimensions")

    cu_seqlens, order, inverse = attention_mask
    q, k, v = (tensor.flatten(0, 1) if order is None else tensor.flatten(0, 1).index_select(0, order) for tensor in qkv)
    out = attention(q, k, v, cu_seqlens, scale)
    return (out if inverse is None else out.index_select(0, inverse)).view(qkv[0].shape), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
