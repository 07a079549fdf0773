"""Plain PyTorch for each operation, and the comparison with it in float64."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

# The largest relative error, in the L2 norm. That of bfloat16 allows for two roundings.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1 / 128}


def error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape
    actual = actual.detach().double()
    expected = expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The result, and each input's gradient for a fixed gradient of the result. The inputs keep their strides."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    index = torch.arange(result.numel(), device=result.device).view(result.shape)
    return [result, *torch.autograd.grad(result, leaves, (index * 37 % 23 - 11.5).to(result.dtype) / 8)]


def compare(ours: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    results = with_gradients(ours, inputs)
    expected = with_gradients(plain, [tensor.double() for tensor in inputs])
    errors = [error(*pair) for pair in zip(results, expected, strict=True)]
    assert all(each <= TOLERANCE[inputs[0].dtype] for each in errors), errors
    return results


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    q, k, v = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(-2, -3)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, bounds: list[int]) -> Tensor:
    out = torch.zeros_like(q)
    for first, end in itertools.pairwise(bounds):
        if end > first:
            out[first:end] = attention(q[first:end], k[first:end], v[first:end])
    return out


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    *tokens, spare = x.split([*counts, len(x) - sum(counts)])
    outputs = [each @ expert.T for each, expert in zip(tokens, weight, strict=True)]
    return torch.cat([*outputs, x.new_zeros(len(spare), weight.shape[1])])


def linear_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy((hidden @ weight.T).flatten(0, -2), labels.flatten(), reduction=reduction)
