"""What each of the four ranks of test_ranks.py checks, in groups of two. Its argument is the device."""

import datetime
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import warpweave
from reference import TOLERANCE, error
from warpweave._peers import peers_of

DEVICE = sys.argv[1]
gather = warpweave.fused_allgather_and_linear
scatter = warpweave.fused_linear_and_reducescatter


def new_group() -> Any:
    """Ranks 0 and 2 form one group and ranks 1 and 3 the other, so group ranks differ from global ranks."""
    return dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The same numbers on both ranks of a group, and different ones in the other group."""
    return torch.randn(shape).div(shape[-1] ** 0.25).to(DEVICE, dtype)


def part(whole: Tensor, dim: int = 0) -> Tensor:
    return whole.detach().chunk(2, dim)[dist.get_rank() // 2]


def assert_close(actual: Tensor, expected: Tensor, roundings: float = 1) -> None:
    tolerance = TOLERANCE.get(actual.dtype, 1 / 1024) * roundings
    assert error(actual, expected) <= tolerance, (error(actual, expected), tolerance)


def check_mlp(mlp: Callable[..., Tensor], dtype: torch.dtype = torch.bfloat16, width: int = 264) -> None:
    """A sharded SwiGLU block has the output and the gradients of the whole one."""
    shapes = [(100, 3, width), (width, 144), (width, 144), (144, width)]
    whole = [random(*shape, dtype=dtype).double().requires_grad_() for shape in shapes]
    dims = [0, 1, 1, 0]
    shards = [part(tensor, dim).to(dtype).requires_grad_() for tensor, dim in zip(whole, dims, strict=True)]
    x, gate, up, down = whole
    expected = (functional.silu(x @ gate) * (x @ up)) @ down
    dy = random(*expected.shape, dtype=dtype)
    y = mlp(*shards)
    assert_close(y, part(expected), roundings=2)
    gradients = torch.autograd.grad(y, shards, part(dy))
    for actual, wanted, dim in zip(gradients, torch.autograd.grad(expected, whole, dy.double()), dims, strict=True):
        assert_close(actual, part(wanted, dim), roundings=2)


def sequence_parallel(group: Any, *, fuse: bool) -> Callable[..., Tensor]:
    def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        a, b = warpweave.sequence_parallel_leading_matmul(x, [gate, up], fuse=fuse, process_group=group)
        return warpweave.sequence_parallel_trailing_matmul(functional.silu(a) * b, down, fuse=fuse, process_group=group)

    return mlp


def outputs_and_gradients(group: Any) -> None:
    def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        a, b = gather(x, [gate.T.contiguous(), up.T], group=group, timeout_s=60)
        return scatter(functional.silu(a) * b, down.T.contiguous(), group=group, timeout_s=60)

    check_mlp(mlp)
    check_mlp(sequence_parallel(group, fuse=True))
    check_mlp(sequence_parallel(group, fuse=False))
    check_mlp(torch.compile(sequence_parallel(group, fuse=True), fullgraph=True, backend="aot_eager"))
    # A wider input needs a new workspace in peer memory.
    check_mlp(mlp, width=520)


def lists_out_and_autocast(group: Any) -> None:
    x = random(12, 16)
    weights = [random(8 * count, 16) for count in range(1, 7)]
    expected = [x.double() @ weight.double().T for weight in weights]
    with torch.inference_mode():
        for actual, wanted in zip(gather(part(x), weights, group=group), expected, strict=True):
            assert_close(actual, wanted)
    for out in (x.new_empty(12, 8), x.new_empty(2, 6, 8), x.new_empty(8, 12).T):
        assert_close(gather(part(x), weights[0], group=group, out=out), expected[0])
        assert_close(out.reshape(12, 8), expected[0])
    outs = [x.new_empty(6, 8), x.new_empty(16, 6).T]
    results = scatter(part(x, 1), [part(weight, 1) for weight in weights[:2]], group=group, out=outs)
    for result, out, wanted in zip(results, outs, expected, strict=False):
        assert result is out
        assert_close(out, part(wanted))
    with torch.autocast(DEVICE, torch.bfloat16):
        cast = gather(part(x).float(), weights[0].float(), group=group)
    assert torch.equal(cast, gather(part(x), weights[0], group=group))
    assert gather(x[:0], weights[0], group=group).shape == scatter(x[:0], weights[0], group=group).shape == (0, 8)


def fp8_with_each_form_of_scales(group: Any) -> None:
    def scaled(rows: int, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """A matrix of 512 columns, its scales for blocks of `height` x `width`, and what the two stand for."""
        values = random(rows, 512).to(torch.float8_e4m3fn)
        scales = torch.rand(-(-rows // height), 512 // width).add(0.5).to(DEVICE)
        return values, scales, values.double() * scales.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)

    def own(scales: Tensor, dim: int) -> Tensor:
        return part(scales, dim) if scales.shape[dim] > 1 else scales

    def both(x: Tensor, x_scales: Tensor, weights: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
        shared: dict[str, Any] = {"group": group, "out_dtype": torch.bfloat16}
        gathered = gather(part(x), weights, scale_scattered_input=own(x_scales, 0), scale_weight=scales, **shared)
        shared |= {"scale_gathered_input": own(x_scales, 1), "scale_weight": own(scales[0], 1)}
        return [*gathered, scatter(part(x, 1), part(weights[0], 1), **shared)]

    for of_x, of_weights in [((300, 512), (264, 512)), ((1, 512), (128, 128)), ((1, 128), (128, 128))]:
        x, x_scales, exact_x = scaled(300, *of_x)
        weights, scales, exact = zip(*(scaled(rows, *of_weights) for rows in (264, 8, 16, 24, 32)), strict=True)
        *gathered, scattered = both(x, x_scales, list(weights), list(scales))
        for actual, weight in zip(gathered, exact, strict=True):
            assert_close(actual, exact_x @ weight.T)
        assert_close(scattered, part(exact_x @ exact[0].T), roundings=2)

    def project(x: Tensor) -> Tensor:
        scaling: dict[str, Any] = {"scale_scattered_input": x_scales, "scale_weight": scales[0]}
        y: Tensor = gather(x, weights[0], group=group, out_dtype=torch.bfloat16, **scaling)
        return y

    assert torch.equal(torch.compile(project, fullgraph=True, backend="aot_eager")(x), project(x))


def other_operands_warn_once(group: Any) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_mlp(sequence_parallel(group, fuse=True), torch.float32)
        check_mlp(sequence_parallel(group, fuse=True), torch.float16)
        check_mlp(sequence_parallel(group, fuse=True), width=21)
    notes = [str(warning.message) for warning in caught if "own collectives" in str(warning.message)]
    causes = ["torch.float32", "torch.float16", "multiples of 8"] if DEVICE == "cuda" else ["on the cpu"]
    assert all(cause in note for cause, note in zip(causes, notes, strict=True)), notes


def refusals(group: Any) -> None:
    x = random(3, 8)
    weight = random(8, 8)
    x8, w8 = (random(rows, 16).to(torch.float8_e4m3fn) for rows in (3, 8))
    one = torch.ones((), device=DEVICE)
    scaled_input: dict[str, Any] = {"group": group, "scale_scattered_input": one}
    scaled: dict[str, Any] = {**scaled_input, "scale_weight": one}
    to_bf16: dict[str, Any] = {"out_dtype": torch.bfloat16}
    cases: list[tuple[Callable[[], object], str]] = [
        (lambda: scatter(x, weight, group=group), "3, which 2 ranks cannot divide"),
        (lambda: gather(x, weight, group=group, out=x), r"needs `out` of \[\(6, 8\)\]"),
        (lambda: gather(x, weight.clone().requires_grad_(), group=group, out=x), "no backward pass"),
        (lambda: gather(x, weight, group=group, scale_weight=x), "needs both kinds of scales"),
        (lambda: gather(x, weight, group=group, out_dtype=torch.float32), "can only be the input's"),
        (lambda: gather(x8, w8, **scaled), "out_dtype must be torch.bfloat16"),
        (lambda: gather(x8, w8, **scaled_input, scale_weight=one.expand(8, 1), **to_bf16), r"one number or \[1, 1\]"),
        (lambda: gather(x8, w8, **scaled_input, scale_weight=one.double(), **to_bf16), "must be torch.float32"),
        (lambda: gather(x8[:, :8], w8[:, :8], **scaled, **to_bf16), "a multiple of 16"),
        (lambda: gather(x8, w8.clone().requires_grad_(), **scaled, **to_bf16), "FP8 has no backward pass"),
        (lambda: gather(x, weight, group=group, timeout_s=0), "timeout_s must be above 0"),
        (lambda: gather(x, weight, group=group, stripes=True), "stripes"),
        (lambda: gather(x, [], group=group), "at least one weight"),
    ]
    for call, cause in cases:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=cause):
            call()
    if DEVICE == "cuda":
        with pytest.raises(ValueError, match=r"\['1 x 8', '2 x 8'\]"):
            gather(x[: 1 + group.rank()], weight, group=group)


def one_ranks_failure_to_connect_reaches_both(group: Any) -> None:
    peers = peers_of(group.group_name)
    assert peers.run_on_all_ranks(lambda: None) is None
    for exchanges_before_failing in range(3):
        peers = type(peers)(group.group_name)

        def step(peers: Any = peers, limit: int = exchanges_before_failing) -> None:
            for _ in range(limit if group.rank() == 1 else 2):
                assert peers.all_gather(b"handle") == [b"handle"] * 2
            if group.rank() == 1:
                raise RuntimeError("no IPC")

        failure = peers.run_on_all_ranks(step)
        assert failure == f"peer memory failed on rank {dist.get_global_rank(group, 1)}: no IPC"


def streams_and_graphs(group: Any) -> None:
    weight = random(64, 64)
    static = random(300, 64)

    def both() -> Tensor:
        return scatter(gather(part(static), part(weight), group=group), part(weight, 1), group=group)

    def assert_right(result: Tensor) -> None:
        assert_close(result, part(static.double() @ weight.double().T @ weight.double().T))

    first = both()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_right(both())
    assert_right(first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = both()
    for _ in range(3):
        static.copy_(random(300, 64))
        graph.replay()
        assert_right(result)
        assert torch.equal(result, both())


def a_timeout_gives_nan_and_then_names_the_rank(fused: Any) -> Callable[[Any], None]:
    def timeout(group: Any) -> None:
        x = random(300, 64)
        weights = [random(264, 64), random(8, 64)]
        assert all(result.isfinite().all() for result in fused(x, weights, group=group))
        if group.rank() == 0:
            assert all(result.isnan().all() for result in fused(x, weights, group=group, timeout_s=0.3))
            with pytest.raises(
                TimeoutError, match=rf"rank 1 of its group.*\[{dist.get_rank()}, {dist.get_rank() + 2}\]"
            ):
                fused(x, weights, group=group)

    return timeout


def main() -> None:
    # gloo serves any number of ranks on one GPU. Only the fallback sends tensors through it.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    checks: list[Callable[[Any], None]] = [
        outputs_and_gradients,
        lists_out_and_autocast,
        fp8_with_each_form_of_scales,
        other_operands_warn_once,
        refusals,
    ]
    checks += [one_ranks_failure_to_connect_reaches_both]
    if DEVICE == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        checks += [streams_and_graphs, *map(a_timeout_gives_nan_and_then_names_the_rank, (gather, scatter))]
    # On a GPU the fallback's warning is an error, so a check that passes has used peer memory.
    warnings.filterwarnings("error" if DEVICE == "cuda" else "ignore", "Warpweave")
    torch.manual_seed(dist.get_rank() % 2)
    for check in checks:
        start = time.monotonic()
        check(new_group())
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{check.__name__}: {time.monotonic() - start:.1f} s", flush=True)
    print(f"rank {dist.get_rank()} passed every check", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
