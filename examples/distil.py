"""Distil one feed-forward layer of a Llama-style model into experts. docs/training.md has the commands.

record  runs the model on text, and saves the layer's inputs and outputs, with a tenth of the text held out
score   loads an export in PyTorch, and prints its error on the held-out tokens
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, silu
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 256


def record(model_name: str, layer: int, text: str, tokens: int, folder: Path) -> None:
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt", verbose=False).input_ids[0, :tokens]
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    if len(windows) < 10:
        raise SystemExit(f"the text has {len(ids)} tokens, and needs {10 * WINDOW}")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).model
    if not 0 <= layer < len(model.layers):
        raise SystemExit(f"--layer is {layer}, and the model has layers 0 to {len(model.layers) - 1}")
    model.layers = model.layers[: layer + 1]
    seen: list[torch.Tensor] = []
    model.layers[layer].mlp.register_forward_hook(lambda _, inputs, out: seen.append(torch.stack([inputs[0], out])))
    for batch in windows.split(8):
        model(batch, use_cache=False)
    # A window's first token is an attention sink, whose activations are far larger than any other's.
    pairs = torch.cat(seen, dim=1)[:, :, 1:]

    folder.mkdir(parents=True, exist_ok=True)
    held = len(windows) // 10
    for name, part in [("train", pairs[:, :-held]), ("held", pairs[:, -held:])]:
        rows = part.flatten(1, 2)
        # A run takes rows in the file's order, so they are shuffled here.
        x, y = rows[:, torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(0))]
        np.save(folder / f"{name}_x.npy", x.numpy())
        np.save(folder / f"{name}_y.npy", y.numpy())
        print(f"{name}: {len(x)} rows of {x.shape[1]}")


def experts(weights: dict[str, torch.Tensor], x: torch.Tensor, top_k: int) -> torch.Tensor:
    """What `--model moe --bare --layers 1` computes."""
    chances, chosen = linear(x, weights["layers.0.router.weight"]).softmax(-1).topk(top_k)
    if top_k > 1:
        chances = chances / chances.sum(-1, keepdim=True)
    y = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        gate, up, down = (weights[f"layers.0.experts.{expert}.{name}_proj.weight"] for name in ("gate", "up", "down"))
        tokens, places = torch.where(chosen == expert)
        hidden = silu(linear(x[tokens], gate)) * linear(x[tokens], up)
        y[tokens] += chances[tokens, places, None] * linear(hidden, down)
    return y


def score(export: Path, top_k: int, folder: Path) -> None:
    x, y = (torch.from_numpy(np.load(folder / f"held_{name}.npy")) for name in "xy")
    error, baseline = (experts(load_file(export), x, top_k) - y).square().mean(), y.square().mean()
    share = float(error / baseline) if baseline else math.nan
    print(f"held-out mean squared error {error:.6f}, which is {share:.3f} of that of putting out zeros")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recorder, scorer = commands.add_parser("record"), commands.add_parser("score")
    for command in (recorder, scorer):
        command.add_argument("folder", type=Path, help="where the recorded tokens are kept")
    recorder.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
    )
    recorder.add_argument("--layer", type=int, default=1)
    recorder.add_argument("--text", type=Path, help="a UTF-8 file [default: Python's language reference, from pydoc]")
    recorder.add_argument("--tokens", type=int, default=65536, help="the most to take")
    scorer.add_argument("export", type=Path, help="a model.safetensors")
    scorer.add_argument("--top-k", type=int, default=2)
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    if flags.command == "record":
        # Some topics repeat others' paragraphs, which would put held-out text among the training text.
        reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
        text = flags.text.read_text(encoding="utf-8") if flags.text else reference
        record(flags.model, flags.layer, text, flags.tokens, flags.folder)
    else:
        score(flags.export, flags.top_k, flags.folder)


if __name__ == "__main__":
    main()
