"""Times the package against PyTorch's own kernels, on one GPU. Results are compared before they are timed.

python python/benchmarks/against_pytorch.py [attention] [head] [fp8] [host]
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpweave
from warpweave._tensors import device_of, matrix

Work = Callable[[], Sequence[Tensor]]


def random(*shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()


def milliseconds(implementations: dict[str, Work], calls: int) -> dict[str, float]:
    """Each implementation's median time. They run in alternating order, because a GPU slows down as it heats."""
    ours, *baselines = implementations.values()
    for baseline in baselines:
        for actual, expected in zip(ours(), baseline(), strict=True):
            error = (actual.float() - expected.float()).norm() / expected.float().norm()
            assert error < 1 / 64, f"the results differ by {error}"
    times: dict[str, list[float]] = {name: [] for name in implementations}
    for turn in range(8):
        for name in list(implementations)[:: 1 if turn % 2 else -1]:
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            implementations[name]()
            start.record()
            for _ in range(calls):
                implementations[name]()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def report(times: dict[str, float]) -> None:
    for name, each in times.items():
        print(f"  {name:22} {each:7.2f} ms, and our speed over it is {each / times['ours']:.3f}")


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """PyTorch's deterministic mode, without its filling of new tensors, which is no part of the kernels' time."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    yield
    torch.use_deterministic_algorithms(False)


def attention() -> None:
    print("Attention, forward and backward: 4 x 4096 tokens, 32 heads on 8, width 128")
    q, k, v = qkv = [random(4, 4096, heads, 128) for heads in (32, 8, 8)]
    d_out = torch.randn_like(q)

    def ours() -> Sequence[Tensor]:
        out = warpweave.attention(q, k, v)
        return out, *torch.autograd.grad(out, qkv, d_out)

    def pytorch(mode: Callable[[], contextlib.AbstractContextManager[object]]) -> Sequence[Tensor]:
        with mode():
            q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            return out, *torch.autograd.grad(out, qkv, d_out)

    implementations: dict[str, Work] = {
        "ours": ours,
        "cuDNN": lambda: pytorch(lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)),
        "deterministic PyTorch": lambda: pytorch(deterministic),
    }
    report(milliseconds(implementations, calls=10))


def head() -> None:
    print("linear_cross_entropy, forward and backward: 16,384 x 2,048 x 128,256")
    hidden, weight = inputs = [random(16384, 2048), random(128256, 2048, scale=0.02)]
    labels = torch.randint(128256, (16384,), device="cuda")

    def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(hidden, weight).float(), labels)

    def step(loss_of: Callable[..., Tensor]) -> Sequence[Tensor]:
        loss = loss_of(hidden, weight, labels)
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    compiled = torch.compile(plain, dynamic=False)
    implementations: dict[str, Work] = {
        "ours": lambda: step(warpweave.linear_cross_entropy),
        "compiled PyTorch": lambda: step(compiled),
    }
    report(milliseconds(implementations, calls=3))
    for name, work in implementations.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = sum(result.nbytes for result in work())
        extra = torch.cuda.max_memory_allocated() - before - gradients
        print(f"  {name:22} {extra / 2**20:7.0f} MiB of PyTorch's memory beyond the inputs and their gradients")


def fp8_gemm(tokens: int, outputs: int, inputs: int) -> None:
    print(f"FP8 GEMM of {tokens} x {outputs} x {inputs}, with scales for 1 x 128 and 128 x 128")
    x, weight = (torch.randn(rows, inputs, device="cuda").to(torch.float8_e4m3fn) for rows in (tokens, outputs))
    x_scales, weight_scales = (
        torch.rand(rows, inputs // 128, device="cuda") + 0.5 for rows in (tokens, outputs // 128)
    )
    column_major_scales = x_scales.T.contiguous().T

    def ours() -> Sequence[Tensor]:
        # The package offers this GEMM only with a collective, so this is the call that its ops make.
        out = x.new_empty(tokens, outputs, dtype=torch.bfloat16)
        device_of(x).linear_fp8((matrix(x), matrix(x_scales)), (matrix(weight), matrix(weight_scales)), matrix(out))
        return [out]

    implementations: dict[str, Work] = {
        "ours": ours,
        "torch._scaled_mm": lambda: [
            torch._scaled_mm(x, weight.T, column_major_scales, weight_scales.T, out_dtype=torch.bfloat16)
        ],
    }
    report(milliseconds(implementations, calls=20))
    exact_x = x[:128].double() * x_scales[:128].repeat_interleave(128, 1)
    exact = exact_x @ (weight.double() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)).T
    for name, work in implementations.items():
        print(f"  {name:22} is {(work()[0][:128] - exact).norm() / exact.norm():.3e} from float64")


def fp8() -> None:
    for shape in ((8192, 8192, 8192), (8192, 28672, 4096), (8192, 4096, 14336)):
        fp8_gemm(*shape)


def host() -> None:
    print("The host's time for a forward call that records its backward pass, with no wait for the GPU")
    x = random(256, 256)
    q = random(2, 128, 4, 64)
    packed = random(256, 4, 64)
    experts = random(2, 128, 256)
    bounds = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")
    counts = bounds.diff()
    labels = torch.arange(256, device="cuda")
    calls: dict[str, Callable[[], Tensor]] = {
        "attention": lambda: warpweave.attention(q, q, q),
        "packed attention": lambda: warpweave.attention(packed, packed, packed, bounds),
        "linear": lambda: warpweave.linear(x, x),
        "linear with GELU": lambda: warpweave.linear(x, x, activation="gelu"),
        "grouped_linear": lambda: warpweave.grouped_linear(x, experts, counts),
        "linear_cross_entropy": lambda: warpweave.linear_cross_entropy(x, x, labels),
        "PyTorch's linear": lambda: functional.linear(x, x),
    }
    for name, call in calls.items():
        times = []
        for _ in range(30):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                call()
            times.append((time.perf_counter() - start) / 20)
        print(f"  {name:22} {statistics.median(times) * 1e6:7.1f} us")


def main() -> None:
    parts = {part.__name__: part for part in (attention, head, fp8, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=lambda name: parts.get(name) or parser.error(f"there is no {name}"))
    chosen = parser.parse_args().parts or parts.values()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for part in chosen:
        part()


if __name__ == "__main__":
    main()
