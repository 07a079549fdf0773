"""What the PyTorch baselines of whole steps share: Warpweave's random weights, and two optimisers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.01
DRAWN_AT_ONCE = 1 << 24


def normal(seed: int, draw: int, rows: int, cols: int) -> Tensor:
    """The same normal random numbers as gpu-kernels/src/random.rs draws."""
    word = 0xFFFFFFFF
    values = torch.empty(rows * cols, device=DEVICE)
    for number, piece in enumerate(values.split(DRAWN_AT_ONCE)):
        c = torch.arange(len(piece), device=DEVICE) + number * DRAWN_AT_ONCE
        a, b, d = (torch.full_like(c, value) for value in (draw & word, draw >> 32, 0))
        for index in range(10):
            first = a * 0xD2511F53
            second = c * 0xCD9E8D57
            a = ((second >> 32) ^ b ^ ((seed & word) + index * 0x9E3779B9)) & word
            c = ((first >> 32) ^ d ^ ((seed >> 32) + index * 0xBB67AE85)) & word
            b = second & word
            d = first & word
        radius = (-2 * ((a + 0.5) / 2**32).log()).sqrt()
        piece.copy_(radius * (math.tau * (b + 0.5) / 2**32).sin())
    return values.view(rows, cols)


@dataclass(frozen=True)
class UpdateRule:
    kind: str  # "adamw" or "sgd"
    learning_rate: float
    clip: float | None
    decays_vectors: bool

    def decay(self, weight: Tensor) -> float:
        return WEIGHT_DECAY if self.kind == "adamw" and (self.decays_vectors or weight.dim() > 1) else 0.0


class StockOptimizer:
    """`clip_grad_norm_` and a fused optimiser from torch.optim. The model gets the f32 weights, and casts them."""

    def __init__(self, rule: UpdateRule) -> None:
        self.rule = rule
        self.weights: list[Tensor] = []
        self.optimizer: torch.optim.Optimizer | None = None
        self.norm_before_clipping: Tensor | None = None

    def register(self, masters: list[Tensor]) -> list[Tensor]:
        """Takes over one layer's f32 weights, and returns the tensors that the model is to use."""
        self.weights += [weight.requires_grad_() for weight in masters]
        return masters

    def begin_step(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def end_microbatch(self) -> None:
        """Autograd has already added the gradients."""

    def end_step(self) -> None:
        rule = self.rule
        if self.optimizer is None:
            decays = {rule.decay(weight) for weight in self.weights}
            groups = [{"params": [w for w in self.weights if rule.decay(w) == d], "weight_decay": d} for d in decays]
            kind = torch.optim.AdamW if rule.kind == "adamw" else torch.optim.SGD
            self.optimizer = kind(groups, rule.learning_rate, fused=True)
        if rule.clip is not None:
            self.norm_before_clipping = torch.nn.utils.clip_grad_norm_(self.weights, rule.clip)
        self.optimizer.step()

    def gradient_norm(self) -> Tensor:
        if self.norm_before_clipping is not None:
            return self.norm_before_clipping
        return torch.nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])


def compile_streaming(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles without autotuning, which clones every output: that takes seconds for an embedding's optimiser state."""
    compiled: Callable[..., None] = torch.compile(function, dynamic=False, options={"triton.autotune_pointwise": False})
    return compiled


@compile_streaming
def add(sums: list[Tensor], terms: list[Tensor]) -> None:
    for total, term in zip(sums, terms, strict=True):
        total.add_(term)


@compile_streaming
def update(rule: UpdateRule, states: list[list[Tensor]], gradients: list[Tensor], factors: Tensor) -> None:
    """`factors` has the scale from clipping, and the reciprocals of AdamW's two bias corrections."""
    for (value, master, *moments), gradient in zip(states, gradients, strict=True):
        direction = gradient.float() * factors[0]
        if moments:
            first = BETAS[0] * moments[0] + (1 - BETAS[0]) * direction
            second = BETAS[1] * moments[1] + (1 - BETAS[1]) * direction * direction
            moments[0].copy_(first)
            moments[1].copy_(second)
            direction = first * factors[1] / ((second * factors[2]).sqrt() + EPSILON)
        updated = master * (1 - rule.learning_rate * rule.decay(master)) - rule.learning_rate * direction
        master.copy_(updated)
        value.copy_(updated)


class CompiledOptimizer:
    """`StockOptimizer`'s update with less memory traffic. The model gets bf16 copies, so there are no cast kernels.

    One compiled kernel for each weight clips its gradient, updates its state and writes its copy. Only a step of
    several microbatches has f32 gradients, which it needs for their sum.
    """

    def __init__(self, rule: UpdateRule, *, accumulates: bool) -> None:
        self.rule = rule
        self.accumulates = accumulates
        # Each of these has a list for each layer, so that all layers share one compiled graph.
        self.values: list[list[Tensor]] = []
        self.states: list[list[list[Tensor]]] = []
        self.sums: list[list[Tensor]] = []
        self.norm: Tensor | None = None
        self.betas = torch.tensor(BETAS, device=DEVICE)
        self.beta_powers = torch.ones(2, device=DEVICE)

    def register(self, masters: list[Tensor]) -> list[Tensor]:
        """Takes over one layer's f32 weights, and returns the tensors that the model is to use."""
        moments = range(2 if self.rule.kind == "adamw" else 0)
        states = [[w.bfloat16(), w, *(torch.zeros_like(w) for _ in moments)] for w in masters]
        self.states.append(states)
        self.values.append([state[0].detach().requires_grad_() for state in states])
        if self.accumulates:
            self.sums.append([torch.zeros_like(w) for w in masters])
        return self.values[-1]

    def gradients(self) -> list[list[Tensor]]:
        return self.sums or [[value.grad for value in layer] for layer in self.values]

    def begin_step(self) -> None:
        for layer in self.sums:
            torch._foreach_zero_(layer)
        for layer in self.values:
            for value in layer:
                value.grad = None

    def end_microbatch(self) -> None:
        for sums, values in zip(self.sums, self.values, strict=False):
            add(sums, [value.grad for value in values])
            for value in values:
                value.grad = None

    def end_step(self) -> None:
        scale = torch.ones(1, device=DEVICE)
        if self.rule.clip is not None:
            self.norm = self.total_norm()
            scale = scale.minimum(self.rule.clip / (self.norm + 1e-6))
        self.beta_powers *= self.betas
        factors = torch.cat([scale, 1 / (1 - self.beta_powers)])
        for states, gradients in zip(self.states, self.gradients(), strict=True):
            update(self.rule, states, gradients, factors)

    def gradient_norm(self) -> Tensor:
        return self.total_norm() if self.norm is None else self.norm

    def total_norm(self) -> Tensor:
        gradients = [gradient for layer in self.gradients() for gradient in layer]
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()


Optimizer = StockOptimizer | CompiledOptimizer
