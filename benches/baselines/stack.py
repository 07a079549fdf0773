"""A stack of SwiGLU or expert blocks in compiled PyTorch.

It starts from Warpweave's initial weights and learns the same teacher: a fixed random MLP that gives the targets.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from weights import DEVICE, Optimizer, normal

# The steps that take Warpweave's own inputs. Later ones draw theirs with PyTorch's generator, which is faster.
EXACT_STEPS = 3
BALANCE = 0.01
EPSILON = 1e-5
DATA_SEED = 1 << 63
TEACHER_SEED = 1 << 62
TEACHER_WIDTH = 64


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), EPSILON).bfloat16()


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def swiglu(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return F.linear(gated(F.linear(x, gate_up.bfloat16())), down.bfloat16())


def route(x: Tensor, router: Tensor, load: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The tokens sorted by expert, each expert's count, the sort's order, the routing weights, and the balance loss."""
    scores = F.linear(x, router.bfloat16()).float()
    top, chosen = scores.topk(k)
    order = chosen.flatten().argsort(stable=True)
    counts = (chosen.view(-1, 1) == torch.arange(len(load), device=DEVICE)).sum(0)
    balance = BALANCE * len(load) * (load * scores.softmax(1).mean(0)).sum()
    return Dispatch.apply(x, order, k), counts, order, top.softmax(1), balance


class Dispatch(torch.autograd.Function):  # type: ignore[misc]
    """Gathers each choice's token. Its backward gathers too, where autograd's would add with atomics."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, order: Tensor, k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.k = k
        return x[order // k]

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy[inverse(ctx.saved_tensors[0])].unflatten(0, (-1, ctx.k)).sum(1), None, None


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=DEVICE))


def combine(x: Tensor, rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    by_token = Dispatch.apply(rows, inverse(order), 1).unflatten(0, weights.shape)
    return x + (by_token * weights[..., None]).sum(1).bfloat16()


class Block:
    def __init__(self, request: dict[str, Any], layer: int, optimizer: Optimizer) -> None:
        def drawn(index: int, rows: int, cols: int) -> Tensor:
            return 0.02 * normal(0, layer << 32 | index, rows, cols)

        d_model = request["d_model"]
        hidden = request["hidden"]
        experts = request["experts"]
        gate_up = [torch.cat([drawn(3 * e + half, hidden, d_model) for half in (0, 1)]) for e in range(experts)]
        down = [drawn(3 * e + 2, d_model, hidden) for e in range(experts)]
        if request["kind"] == "grouped":
            gate_up = [torch.stack(gate_up)]
            down = [torch.stack(down)]
        masters = [torch.ones(d_model, device=DEVICE), drawn(3 * experts, experts, d_model), *gate_up, *down]
        self.gain, self.router, *matrices = optimizer.register(masters)
        self.gate_up = matrices[: len(gate_up)]
        self.down = matrices[len(gate_up) :]
        self.load = torch.full((experts,), 1 / experts, device=DEVICE)
        self.k: int = request["top_k"]


def norm_and_route(x: Tensor, block: Block) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    routed = route(norm(x, block.gain), block.router, block.load.clone(), block.k)
    block.load = routed[1] / routed[1].sum()
    return routed


Forward = Callable[[Tensor, Block], tuple[Tensor, Tensor]]


def dense(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    return x + swiglu(norm(x, block.gain), block.gate_up[0], block.down[0]), torch.zeros((), device=DEVICE)


def grouped(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    rows, counts, order, weights, balance = norm_and_route(x, block)
    ends = counts.cumsum(0).int()
    hidden = gated(torch._grouped_mm(rows, block.gate_up[0].bfloat16().mT, offs=ends))
    return combine(x, torch._grouped_mm(hidden, block.down[0].bfloat16().mT, offs=ends), order, weights), balance


def looping() -> Forward:
    """The host needs the counts, so the parts before, in and after the loop are compiled separately."""
    before = torch.compile(norm_and_route)
    expert = torch.compile(swiglu)
    after = torch.compile(combine)

    def loop(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        rows, counts, order, weights, balance = before(x, block)
        parts = rows.split(counts.tolist())
        for part in parts:
            torch._dynamo.maybe_mark_dynamic(part, 0)
        return after(x, torch.cat(list(map(expert, parts, block.gate_up, block.down))), order, weights), balance

    return loop


class StackTrainer:
    """benches/models/stacks.rs makes the request. Its `kind` is `dense`, `grouped` or `loop`."""

    def __init__(self, request: dict[str, Any], optimizer: Optimizer) -> None:
        kind = request["kind"]
        d_model = request["d_model"]
        self.blocks = [Block(request, layer, optimizer) for layer in range(request["layers"])]
        self.optimizer = optimizer
        self.shape = (request["batch"], d_model)
        shapes = enumerate([(TEACHER_WIDTH, d_model), (d_model, TEACHER_WIDTH)])
        self.teacher = [(normal(TEACHER_SEED, n, rows, cols) / cols**0.5).bfloat16() for n, (rows, cols) in shapes]
        self.forward: Forward = looping() if kind == "loop" else {"dense": dense, "grouped": grouped}[kind]
        if kind == "loop":
            self.error = torch.compile(self.error)  # type: ignore[method-assign]
        else:
            self.losses = torch.compile(self.losses)  # type: ignore[method-assign]

    def error(self, x: Tensor, y: Tensor) -> Tensor:
        target = x + F.linear(F.gelu(F.linear(x, self.teacher[0])), self.teacher[1])
        return F.mse_loss(y.float(), target.float())

    def losses(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = x
        total = torch.zeros((), device=DEVICE)
        for block in self.blocks:
            y, balance = self.forward(y, block)
            total = total + balance
        return self.error(x, y), total

    def step(self, number: int) -> Tensor:
        if number < EXACT_STEPS:
            x = normal(DATA_SEED, number, *self.shape).bfloat16()
        else:
            x = torch.randn(self.shape, dtype=torch.bfloat16, device=DEVICE)
        self.optimizer.begin_step()
        error, balance = self.losses(x)
        (error + balance).backward()
        self.optimizer.end_step()
        return error.detach()
