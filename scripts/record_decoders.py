"""Record what transformers computes for tiny random models, as the fixtures in tests/data/decoders.

Usage: record_decoders.py [FOLDER]
It needs torch and transformers, and runs on the CPU in f32.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

STEPS = 3
SEQUENCES = 8
SEQ_LEN = 5
LEARNING_RATE = 0.25
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# With heads of width 8, this keeps one frequency, blends one, and divides the other two.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 3,
        "rope_parameters": LLAMA3,
    },
    "mistral": {
        "num_key_value_heads": 1,
        "pad_token_id": 30,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    },
    "qwen2": {"hidden_size": 24, "num_attention_heads": 6, "vocab_size": 29, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 6, "attention_bias": True, "rms_norm_eps": 0.01},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 6},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 5,
        "mlp_only_layers": [1],
    },
}


def random_model(family: str) -> Any:
    """A model whose biases and gains matter, and whose weights are exact in bf16."""
    config = AutoConfig.for_model(family, **(SIZES | FAMILIES[family]))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            deviation = 0.25 if weight.dim() == 1 else weight.shape[-1] ** -0.5
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            weight.copy_((mean + deviation * torch.randn(weight.shape)).bfloat16())
    return model


def save(model: Any, weights: Path, fused_experts: bool = False) -> None:
    """Saves the weights to a file, and config.json beside it."""
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(temporary, save_original_format=not fused_experts)
        shutil.copy(Path(temporary, "model.safetensors"), weights)
        shutil.copy(Path(temporary, "config.json"), weights.parent)


def record(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    model = random_model(family)
    tokens = torch.randint(model.config.vocab_size, (STEPS, SEQUENCES, SEQ_LEN))
    logits = model(tokens[0, :1]).logits.flatten().tolist()
    # The initial weights are kept in bf16, which halves their file. Converting the whole model would round RoPE too.
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(temporary)
        rounded = AutoModelForCausalLM.from_pretrained(temporary, dtype=torch.bfloat16)
        save(rounded, folder / "model.safetensors", fused_experts=family == "qwen3_moe")

    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    losses = []
    for batch in tokens:
        loss = model(batch, labels=batch).loss
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save(model, folder / "trained.safetensors")
    figures = {"tokens": tokens.flatten().tolist(), "losses": losses, "logits": [round(x, 7) for x in logits]}
    (folder / "figures.json").write_text(json.dumps(figures, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "tests/data/decoders"
    for name in FAMILIES:
        record(name, root / name)
