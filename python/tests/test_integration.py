"""The ops as parts of PyTorch: opcheck, strides, autocast, torch.compile, streams and CUDA graphs."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

import warpweave
from reference import error, with_gradients

OPS = torch.ops.warpweave


def integers(like: Tensor, *values: int) -> Tensor:
    """An int32 tensor on `like`'s device, made without a copy from the host so that a CUDA graph can capture it."""
    return torch.stack([like.new_full((), value, dtype=torch.int32) for value in values])


# Each takes x of [96, 128] and w of [128, 128].
CALLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda x, w: warpweave.linear(x, w),
    "gelu": lambda x, w: warpweave.linear(x, w, w[0], "gelu"),
    "experts": lambda x, w: warpweave.grouped_linear(x, w.unflatten(0, (2, 64)), integers(x, 70, 26)),
    "attention": lambda x, w: warpweave.attention(*(t.unflatten(1, (2, 64)) for t in (x, w[:96], w[32:]))),
    "head": lambda x, w: warpweave.linear_cross_entropy(x, w, torch.arange(96, device=x.device)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS.keys())


def operands(dtype: torch.dtype = torch.bfloat16, device: str | None = None) -> list[Tensor]:
    return [torch.randn(rows, 128, dtype=dtype, device=device) / 4 for rows in (96, 128)]


def all_calls(x: Tensor, w: Tensor) -> Tensor:
    return torch.cat([call(x, w).flatten().float() for call in CALLS.values()])


@pytest.mark.usefixtures("device")
def test_opcheck() -> None:
    def floats(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)

    counts = torch.tensor([2, 4])
    packed = (floats(6, 4, 8), floats(6, 2, 8), floats(6, 2, 8), torch.tensor([0, 2, 5]), 0.5)
    with torch.no_grad():
        plain = [value.detach() if isinstance(value, Tensor) else value for value in packed]
        out, log_sums = OPS.attention(*plain)
    cases: list[tuple[Any, tuple[Any, ...]]] = [
        (OPS.linear, (floats(2, 3, 8), floats(8, 16).detach().T.requires_grad_(), floats(16))),
        (OPS.linear_gelu, (floats(6, 8), floats(16, 8), None, True)),
        (OPS.grouped_linear, (floats(6, 8), floats(2, 16, 8), counts)),
        (OPS.grouped_linear_weight_gradient, (floats(6, 16).detach(), floats(6, 8).detach(), counts)),
        (OPS.attention, packed),
        (OPS.attention, (floats(2, 3, 4, 8), floats(2, 3, 2, 8), floats(2, 3, 2, 8), None, None)),
        (OPS.attention_backward, (*plain, out, log_sums, torch.randn_like(out))),
        (OPS.linear_cross_entropy, (floats(6, 8), floats(16, 8), torch.arange(6), 3, "mean", True, True)),
    ]
    for op, arguments in cases:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


STRIDED: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "wide rows": lambda x: torch.cat([x, x], 1)[:, 128:],
    "unaligned": lambda x: torch.cat([x[:, :3], x], 1)[:, 3:],
    "transposed": lambda x: x.T.contiguous().T,
    "every other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@each_call
@pytest.mark.usefixtures("device")
def test_an_earlier_layer_gets_the_same_gradient_through_any_strides(call: Callable[..., Tensor]) -> None:
    x, w = operands()
    layer = torch.nn.Linear(128, 128, dtype=torch.bfloat16)
    gradients = []
    for restride in STRIDED.values():
        layer.zero_grad()
        call(restride(layer(x)), w).sum().backward()
        assert layer.weight.grad is not None and layer.weight.grad.any()
        gradients.append(layer.weight.grad)
    assert all(error(gradient, gradients[0]) < 1e-3 for gradient in gradients)


@each_call
def test_autocast_computes_in_bfloat16(device: str, call: Callable[..., Tensor]) -> None:
    inputs = operands(torch.float32)
    result, *gradients = with_gradients(torch.autocast(device, torch.bfloat16)(call), inputs)
    expected, *expected_gradients = with_gradients(call, [tensor.bfloat16() for tensor in inputs])
    assert result.dtype == expected.dtype and torch.equal(result, expected)
    for gradient, rounded in zip(gradients, expected_gradients, strict=True):
        assert gradient.dtype == torch.float32 and error(gradient, rounded) < 1 / 256
    with torch.autocast(device, torch.float16), pytest.raises(TypeError, match="bfloat16"):
        call(*inputs)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_compiled_graph_gives_the_eager_results(where: str) -> None:
    # On a GPU this mode also replays the graph as a CUDA graph, from its third call on.
    compiled = torch.compile(all_calls, fullgraph=True, mode="reduce-overhead" if where == "cuda" else None)
    for _ in range(4):
        inputs = operands(torch.float32, where)
        expected = with_gradients(all_calls, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        errors = list(map(error, with_gradients(compiled, inputs), expected))
        assert all(each < 1e-5 for each in errors), errors


@pytest.fixture
def group_of_one() -> Iterator[Any]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("fused", [warpweave.fused_allgather_and_linear, warpweave.fused_linear_and_reducescatter])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_code_sees_a_write_to_a_transposed_view(where: str, fused: Any, group_of_one: Any) -> None:
    def write_and_read(x: Tensor, w: Tensor, base: Tensor) -> Tensor:
        fused(x, w, group=group_of_one, out=base.T[:, 1:])
        return base + 1

    x, w = operands(torch.float32, where)
    expected = torch.cat([x.new_ones(1, 96), warpweave.linear(x, w).T])
    for function in (write_and_read, torch.compile(write_and_read, fullgraph=True)):
        base = x.new_ones(129, 96)
        assert torch.equal(function(x, w, base), expected + 1) and torch.equal(base, expected)


def test_autograd_notices_that_out_was_overwritten(group_of_one: Any) -> None:
    x, w = operands()
    out = torch.ones_like(x)
    product = out * torch.ones_like(x, requires_grad=True)
    warpweave.fused_allgather_and_linear(x, w, group=group_of_one, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.gpu
def test_each_launch_follows_the_current_stream() -> None:
    batches = [operands(device="cuda") for _ in range(4)]
    expected = [with_gradients(all_calls, inputs) for inputs in batches]
    static = [torch.zeros_like(tensor) for tensor in batches[0]]

    def load(batch: int) -> None:
        # A kernel on any other stream would run during this delay, and read the last batch.
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(static, batches[batch])

    for batch, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()]):
        with torch.cuda.stream(stream):
            with_gradients(all_calls, static)
            load(batch)
            assert all(map(torch.equal, with_gradients(all_calls, static), expected[batch]))

    # No op has run on the stream that captures.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(all_calls, static)
    for batch in (2, 3):
        load(batch)
        graph.replay()
        assert all(map(torch.equal, results, expected[batch]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_leaves_the_current_one_alone() -> None:
    inputs = operands(device="cuda:0")
    result = all_calls(*(tensor.to("cuda:1") for tensor in inputs))
    assert torch.cuda.current_device() == 0 and error(result.to("cuda:0"), all_calls(*inputs)) < 1 / 128


def test_importing_and_calling_leave_the_process_alone() -> None:
    program = """
import os, sys, torch
before = dict(os.environ)
import warpweave
warpweave.linear(torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)).sum().backward()
assert dict(os.environ) == before and "transformers" not in sys.modules
"""
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    subprocess.run([sys.executable, "-c", program], env=kept, check=True)
