"""A tied Llama or Qwen2 model in fast PyTorch: each layer and the head compiled, and cuDNN's attention."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from weights import DEVICE, Optimizer, normal

ATTENTION = SDPBackend.CUDNN_ATTENTION if DEVICE == "cuda" else SDPBackend.FLASH_ATTENTION
CHUNK_TOKENS = 4096


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), epsilon).bfloat16()


def layer(x: Tensor, weights: list[Tensor], cos: Tensor, sin: Tensor, heads: list[int], epsilon: float) -> Tensor:
    """`x` is [sequences, length, d_model], and `heads` counts those of q, k and v."""

    def rope(x: Tensor) -> Tensor:
        low, high = x.float().chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).bfloat16()

    first_gain, second_gain, *matrices = weights
    qkv, out, gate_up, down, *bias = (w.bfloat16() for w in matrices)
    q, k, v = F.linear(rms_norm(x, first_gain, epsilon), qkv, *bias).unflatten(2, (sum(heads), -1)).split(heads, 2)
    with sdpa_kernel(ATTENTION):
        by_head = (part.transpose(1, 2) for part in (rope(q), rope(k), v))
        attended = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
    gate, up = F.linear(rms_norm(x, second_gain, epsilon), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def head(x: Tensor, gain: Tensor, table: Tensor, labels: Tensor, epsilon: float, scale: float) -> Tensor:
    logits = F.linear(rms_norm(x, gain, epsilon), table.bfloat16())
    return F.cross_entropy(logits.float(), labels, reduction="sum") * scale


def chunk_loss(normed: Tensor, table: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One chunk's contribution to the loss, and the gradient of its logits."""
    logits = F.linear(normed, table).float()
    log_sums = logits.logsumexp(1, keepdim=True)
    is_label = labels[:, None] == torch.arange(len(table), device=DEVICE)
    loss = (log_sums - (logits * is_label).sum(1, keepdim=True)).sum()
    return loss * scale, (((logits - log_sums).exp() - is_label.float()) * scale).bfloat16()


@functools.cache
def compiled(function: Callable[..., Any], mode: str) -> Any:
    return torch.compile(function, dynamic=False, mode=mode)


def rope_frequencies(config: dict[str, Any]) -> Tensor:
    width = config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, width, 2, device=DEVICE) / width)
    if llama3 := config.get("rope_scaling"):
        turns = llama3["original_max_position_embeddings"] * frequencies / math.tau
        low, high = llama3["low_freq_factor"], llama3["high_freq_factor"]
        return (frequencies / llama3["factor"]).lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))
    return frequencies


class DecoderTrainer:
    """Trains the model that benches/models/language.rs describes in `request`.

    With `compile_only` it has one layer and one microbatch, which is enough to compile every graph.
    """

    def __init__(self, request: dict[str, Any], optimizer: Optimizer, *, compile_only: bool) -> None:
        def weight(*names: str) -> Tensor:
            """The named weights with Warpweave's initial values, concatenated along the first dimension."""
            parts = []
            for name in names:
                shape, draw = request["weights"][name]
                if draw is None:
                    parts.append(torch.full(shape, float(name.endswith("weight")), device=DEVICE))
                else:
                    parts.append(normal(0, draw, *shape).mul_(config.get("initializer_range", 0.02)))
            return torch.cat(parts)

        def layer_weights(prefix: str) -> list[Tensor]:
            qkv = [f"self_attn.{part}_proj" for part in "qkv"]
            stacks = [["input_layernorm"], ["post_attention_layernorm"], qkv, ["self_attn.o_proj"]]
            stacks += [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]
            weights = [weight(*(f"{prefix}{name}.weight" for name in stack)) for stack in stacks]
            if config["model_type"] == "qwen2":
                weights.append(weight(*(f"{prefix}{name}.bias" for name in qkv)))
            return optimizer.register(weights)

        config = request["config"]
        length = request["seq_len"]
        self.optimizer = optimizer
        self.table, self.gain = optimizer.register([weight("model.embed_tokens.weight"), weight("model.norm.weight")])
        layers = 1 if compile_only else config["num_hidden_layers"]
        self.layers = [layer_weights(f"model.layers.{index}.") for index in range(layers)]
        angles = torch.arange(length, device=DEVICE)[:, None, None] * rope_frequencies(config)
        self.cos = angles.cos()
        self.sin = angles.sin()
        self.heads = [config["num_attention_heads"], *2 * [config["num_key_value_heads"]]]
        self.epsilon = config["rms_norm_eps"]
        self.scale = 1 / request["batch"]
        # CUDA graphs are left out: every layer calls one compiled function, and the host already runs ahead.
        self.mode = "max-autotune-no-cudagraphs" if "max-autotune" in request["options"] else "default"
        self.backward = self.backward_in_chunks if "chunked-loss" in request["options"] else self.backward_whole

        ids = torch.frombuffer(bytearray(Path(request["tokens"]).read_bytes()), dtype=torch.int32).long().to(DEVICE)
        sequences = request["batch"] // length // request["microbatches"]
        # [steps, microbatches, sequences, length + 1]
        self.ids = ids.view(-1, request["microbatches"], sequences, length + 1)[:, : 1 if compile_only else None]

    def backward_whole(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = compiled(head, self.mode)(x, self.gain, self.table, labels, self.epsilon, self.scale)
        loss.backward()
        return loss.detach()

    def backward_in_chunks(self, x: Tensor, labels: Tensor) -> Tensor:
        """The head's gradients are taken with the loss, so only one chunk's logits exist at a time."""
        normed = compiled(rms_norm, self.mode)(x, self.gain, self.epsilon)
        table = self.table.detach().bfloat16()
        d_normed = torch.empty_like(normed)
        d_table = torch.zeros_like(table)
        total = torch.zeros((), device=DEVICE)
        chunks = (whole.split(CHUNK_TOKENS) for whole in (normed.detach(), labels, d_normed))
        for hidden, targets, d_hidden in zip(*chunks, strict=True):
            loss, d_logits = compiled(chunk_loss, self.mode)(hidden, table, targets, self.scale)
            torch.mm(d_logits, table, out=d_hidden)
            d_table.addmm_(d_logits.T, hidden)
            total += loss
        torch.autograd.backward([normed, self.table], [d_normed, d_table.to(self.table.dtype)])
        return total

    def step(self, number: int) -> Tensor:
        self.optimizer.begin_step()
        total = torch.zeros((), device=DEVICE)
        for ids in self.ids[number % len(self.ids)]:
            x = F.embedding(ids[:, :-1].contiguous(), self.table).bfloat16()
            for weights in self.layers:
                x = compiled(layer, self.mode)(x, weights, self.cos, self.sin, self.heads, self.epsilon)
            total += self.backward(x.flatten(0, 1), ids[:, 1:].clone().flatten())
            self.optimizer.end_microbatch()
        self.optimizer.end_step()
        return total
