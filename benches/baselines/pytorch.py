"""The PyTorch baselines. The benchmarks start this script and send one request a line.

version              PyTorch's version
NAME DTYPE SIZE...   captures the operation NAME, on random data, as a CUDA graph
time RUNS            replays it and answers with the microseconds of one run
"""

import sys
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

Work = Callable[[], object]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda")


def streaming(name: str, dtype: torch.dtype, rows: int, cols: int) -> Work:
    x = random(dtype, rows, cols)
    other = random(dtype, rows, cols)
    order = torch.randperm(rows, device="cuda")
    one = torch.ones((), dtype=dtype, device="cuda")
    pairs = order.view(-1, 2)
    weights = random(dtype, rows // 2, 2)
    converted = torch.empty_like(x, dtype=torch.bfloat16 if dtype == torch.float32 else torch.float32)
    works: dict[str, Work] = {
        "gelu": lambda: F.gelu(x),
        "gelu_backward": lambda: torch.ops.aten.gelu_backward(x, other),
        "sum": lambda: x.sum(),
        "row_sums": lambda: x.sum(1),
        "column_sums": lambda: x.sum(0),
        "sum_ranks": lambda: x.view(8, -1, cols).sum(0),
        "mean_square": lambda: (x.square().mean(), x * (2 / x.numel())),
        "squared_error": lambda: (F.mse_loss(x, other), torch.ops.aten.mse_loss_backward(one, x, other, 1)),
        "pack": lambda: x.index_select(0, order),
        "unpack": lambda: F.embedding_bag(pairs, x, mode="sum", per_sample_weights=weights),
        "cast": lambda: converted.copy_(x),
        "sgd": lambda: x.add_(other, alpha=-1e-3),
        "sgd_and_cast": lambda: converted.copy_(x.add_(other, alpha=-1e-3)),
    }
    return works[name]


def linear_gelu(dtype: torch.dtype, m: int, n: int, k: int) -> Work:
    x = random(dtype, m, k)
    w = random(dtype, n, k)
    return lambda: F.gelu(F.linear(x, w))


def grouped(name: str, dtype: torch.dtype, n: int, k: int, *counts: int) -> Work:
    x = random(dtype, sum(counts), k)
    dy = random(dtype, sum(counts), n)
    w = random(dtype, len(counts), n, k)
    ends = torch.tensor(counts, device="cuda").cumsum(0).int()
    a, b = {"forward": (x, w.transpose(1, 2)), "dgrad": (dy, w), "wgrad": (dy.t(), x)}[name]
    return lambda: torch._grouped_mm(a, b, offs=ends)


def preset(name: str, dtype: torch.dtype, batch: int, microbatches: int, d_model: int, hidden: int) -> Work:
    """Both replicas' step of a preset, unsharded and with no communication."""
    w1, w2 = (0.02 * random(dtype, *shape) for shape in ((hidden, d_model), (d_model, hidden)))
    optimizer = torch.optim.SGD((w1.requires_grad_(), w2.requires_grad_()), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        for _ in range(microbatches):
            x = random(dtype, 2 * batch // microbatches, d_model)
            y = F.linear(F.gelu(F.linear(x, w1)), w2)
            (F.mse_loss(y, x) / microbatches if name == "pp" else y.square().mean()).backward()
        optimizer.step()

    return step


def attention(baseline: str, backward: int, heads: int, kv_heads: int, width: int, *lengths: int) -> Work:
    """One pass of causal attention. `cuDNN` and `flash` take documents of one length, and `varlen_attn` any."""
    tokens = sum(lengths)
    q, k, v = (random(torch.bfloat16, tokens, count, width).requires_grad_() for count in (heads, kv_heads, kv_heads))
    bounds = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()

    def forward() -> Tensor:
        if baseline == "varlen_attn":
            out = varlen_attn(q, k, v, bounds, bounds, max(lengths), max(lengths), window_size=(-1, 0))
            return cast(Tensor, out)
        batched = [x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in (q, k, v)]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if baseline == "cuDNN" else SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)

    if not backward:
        return forward
    out = forward()
    d_out = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)


def decoder(name: str, dtype: torch.dtype, tokens: int, cols: int, vocabulary: int) -> Work:
    x = random(dtype, tokens, cols)
    weight = random(dtype, vocabulary, cols)
    ids = torch.arange(tokens, device="cuda") * 12_347 % (1 if name.endswith("one_token") else vocabulary)
    if name == "rms_norm":
        return lambda: F.rms_norm(x, (cols,), weight[0], 1e-5)
    if name == "embedding":
        return lambda: F.embedding(ids, weight)
    return lambda: torch.ops.aten.embedding_dense_backward(x, ids, vocabulary, -1, False)


def make(name: str, dtype: torch.dtype, sizes: list[int]) -> Work:
    family, _, member = name.partition("/")
    if family == "grouped":
        return grouped(member, dtype, *sizes)
    if family == "attention":
        return attention(member, *sizes)
    if family == "decoder":
        return decoder(member, dtype, *sizes)
    if family == "preset":
        return preset(member, dtype, *sizes)
    return linear_gelu(dtype, *sizes) if name == "linear_gelu" else streaming(name, dtype, *sizes)


class Replay:
    """Work that is captured several times in one CUDA graph, as ours is."""

    RUNS = 4

    def __init__(self, work: Work) -> None:
        self.work = work
        self.graph = torch.cuda.CUDAGraph()
        work()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            for _ in range(self.RUNS):
                work()

    def microseconds(self, runs: int) -> float:
        replays = -(-runs // self.RUNS)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / (replays * self.RUNS))


def main() -> None:
    # A graph cannot be captured on the default stream, and a backward pass runs on the stream of its forward pass.
    torch.cuda.set_stream(torch.cuda.Stream())
    replay: Replay | None = None
    for line in sys.stdin:
        request, *words = line.split()
        try:
            if request == "version":
                print("ok", torch.__version__)
            elif request == "time" and replay:
                print("ok", replay.microseconds(int(words[0])))
            else:
                replay = Replay(make(request, DTYPES[words[0]], [int(word) for word in words[1:]]))
                print("ok ready")
        except (RuntimeError, AttributeError) as error:
            print("error", str(error).splitlines()[0])


if __name__ == "__main__":
    main()
