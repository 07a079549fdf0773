"""Compare `runtime train --init` with PyTorch on one feed-forward layer of a real Llama-style model.

Usage: check_llama_layer.py [--runtime PATH] [--model NAME] [--layer N] [more flags for runtime train, such as --tp 2]
It needs torch and transformers, and exits with 1 if the output or a gradient is over 1e-5 from PyTorch's.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BOUND = 1e-5
# One SGD step at this learning rate leaves the gradient in the export, to f32's precision.
LEARNING_RATE = 2.0**30
TEXT = "A feed-forward layer widens each token, gates it, and narrows it again. Its gradient is two more GEMMs. " * 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runtime", default="runtime")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=10)
    flags, layout = parser.parse_known_args()
    source = flags.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"])

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).model
    layer = model.layers[flags.layer].mlp
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].detach()))
    model(AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids)
    x = seen[0]
    output = layer(x)
    targets = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    torch.nn.functional.mse_loss(output, targets).backward()

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data.safetensors")
        save_file({"x": x, "output": output.detach(), "targets": targets}, data)

        def step(targets: str) -> Path:
            folder = Path(scratch, targets)
            sizes = f"--d-model {x.shape[1]} --hidden {layer.intermediate_size} --batch {len(x)}"
            line = f"train --model swiglu --bare --layers 1 {sizes} --optimizer sgd --lr {LEARNING_RATE} --steps 1"
            files = ["--init", source, "--data", f"{data}:x", "--targets", f"{data}:{targets}", "--save", str(folder)]
            command = [flags.runtime, *line.split(), "--init-layer", str(flags.layer), *files, *layout]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return folder

        # With PyTorch's output as the target, the loss is the mean square of the difference.
        with (step("output") / "metrics.csv").open() as file:
            loss = float(next(csv.DictReader(file))["loss"])
        errors = {"output (root mean square)": (loss / output.square().mean().item()) ** 0.5}
        after = load_file(step("targets") / "model.safetensors")
        for name, weight in layer.named_parameters():
            gradient = (weight.double() - after[f"layers.0.{name}"].double()) / LEARNING_RATE
            errors[f"{name} (largest)"] = ((gradient - weight.grad).abs().max() / weight.grad.abs().max()).item()
    for name, error in errors.items():
        print(f"{name}: relative error {error:.2e}")
    return 0 if all(error <= BOUND for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
