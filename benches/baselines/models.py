"""PyTorch's side of `cargo bench --bench models`: compiled blocks, f32 weights cast to bf16, and fused AdamW.

version                                                    PyTorch's version
dense|loop|grouped LAYERS D_MODEL HIDDEN EXPERTS K BATCH   makes the model, and trains it from Warpweave's weights on
                                                           Warpweave's data; answers with each step's loss and norm
time STEPS                                                 trains on, and answers with the microseconds of one step
"""

import math
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHECKED_STEPS = 3
LEARNING_RATE = 1e-5
BALANCE = 0.01
EPSILON = 1e-5
DATA_SEED = 1 << 63
TEACHER_SEED = 1 << 62
TEACHER_WIDTH = 64


def normal(seed: int, draw: int, rows: int, cols: int) -> Tensor:
    """The same normal random numbers as gpu-kernels/src/random.rs draws."""
    word = 0xFFFFFFFF
    c = torch.arange(rows * cols, device=DEVICE)
    a, b, d = (torch.full_like(c, value) for value in (draw & word, draw >> 32, 0))
    for index in range(10):
        first = a * 0xD2511F53
        second = c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ ((seed & word) + index * 0x9E3779B9)) & word
        c = ((first >> 32) ^ d ^ ((seed >> 32) + index * 0xBB67AE85)) & word
        b = second & word
        d = first & word
    radius = (-2 * ((a + 0.5) / 2**32).log()).sqrt()
    return (radius * (math.tau * (b + 0.5) / 2**32).sin()).view(rows, cols)


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain, EPSILON).bfloat16()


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
    def __init__(self, kind: str, layer: int, d_model: int, hidden: int, experts: int, k: int) -> None:
        def drawn(index: int, rows: int, cols: int) -> Tensor:
            return 0.02 * normal(0, layer << 32 | index, rows, cols)

        self.gate_up = [torch.cat([drawn(3 * e + half, hidden, d_model) for half in (0, 1)]) for e in range(experts)]
        self.down = [drawn(3 * e + 2, d_model, hidden) for e in range(experts)]
        if kind == "grouped":
            self.gate_up = [torch.stack(self.gate_up)]
            self.down = [torch.stack(self.down)]
        self.gain = torch.ones(d_model, device=DEVICE)
        self.router = drawn(3 * experts, experts, d_model)
        self.load = torch.full((experts,), 1 / experts, device=DEVICE)
        self.k = k
        self.parameters = [w.requires_grad_() for w in (*self.gate_up, *self.down, self.gain, self.router)]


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


class Trainer:
    def __init__(self, kind: str, layers: int, d_model: int, hidden: int, experts: int, k: int, batch: int) -> None:
        self.blocks = [Block(kind, layer, d_model, hidden, experts, k) for layer in range(layers)]
        self.parameters = [w for block in self.blocks for w in block.parameters]
        self.optimizer = torch.optim.AdamW(self.parameters, LEARNING_RATE, fused=True)
        self.shape = (batch, d_model)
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

    def step(self, x: Tensor) -> Tensor:
        self.optimizer.zero_grad(set_to_none=True)
        error, balance = self.losses(x)
        (error + balance).backward()
        self.optimizer.step()
        return error.detach()

    def figures(self, step: int) -> str:
        error = self.step(normal(DATA_SEED, step, *self.shape).bfloat16())
        gradients = [w.grad for w in self.parameters if w.grad is not None]
        return f"{error.item()} {torch.nn.utils.get_total_norm(gradients).item()}"

    def microseconds(self, steps: int) -> float:
        def run(count: int) -> float:
            errors = [self.step(torch.randn(self.shape, dtype=torch.bfloat16, device=DEVICE)) for _ in range(count)]
            if not math.isfinite(errors[-1].item() + self.blocks[0].gain[0].item()):
                raise RuntimeError("the loss is not finite")
            return time.perf_counter()

        start = run(1)
        return 1e6 * (run(steps) - start) / steps


def main() -> None:
    trainer: Trainer | None = None
    for line in sys.stdin:
        request, *words = line.split()
        try:
            if request == "version":
                print("ok", torch.__version__)
            elif request == "time" and trainer:
                print("ok", trainer.microseconds(int(words[0])))
            else:
                trainer = Trainer(request, *map(int, words))
                figures = [trainer.figures(step) for step in range(CHECKED_STEPS)]
                torch.cuda.empty_cache()
                print("ok", *figures)
        except (RuntimeError, AttributeError) as error:
            print("error", str(error).splitlines()[0])


if __name__ == "__main__":
    main()
