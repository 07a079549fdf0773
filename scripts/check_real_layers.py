"""Check a real model's layers against float64, on the activations and gradients that they meet on real text.

  record FILE   runs the model in f32 on the CPU, and saves some layers' weights, inputs and output gradients
  check FILE    runs each of them in Warpweave, and in transformers in bf16 and in float64, and compares the results

Random weights have no outliers, and a trained model has large ones. `check` exits with 1 if any of Warpweave's errors
is over twice that of transformers in bf16. With `--dtype fp8`, the linear layers of transformers round their operands
to FP8 too. It needs torch and transformers, and the example `step_gradients`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# The most that our error may be, as a multiple of that of transformers.
BOUND = 2.0
# The recorded gradients are those of the summed loss. They are divided by this and by the number of tokens, which
# keeps the logits near zero even for an outlier's token.
SHRINK = 1 << 14
# The most that the gradient which a layer gets may differ from the recorded one, as a fraction of its norm.
MOST_CHANGE = 0.1
EMBEDDING = "model.embed_tokens.weight"
LAYER = "model.layers.0."


def record(arguments: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)
    text = topics["specialnames"]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids
    ids = ids[:, : arguments.tokens + 1]
    # The input of each layer, and then the last one's output.
    hidden_states = [model.get_input_embeddings()(ids[:, :-1]).requires_grad_()]
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _module, _inputs, output: hidden_states.append(output))
    logits = model(inputs_embeds=hidden_states[0], use_cache=False).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")
    gradients = torch.autograd.grad(loss, hidden_states)

    largest = torch.tensor([hidden.abs().max().item() for hidden in hidden_states])
    print("The largest activation after each layer:", *(f"{value:.0f}" for value in largest[1:]))
    layers = arguments.layers or sorted({0, int(largest.diff().argmax()), len(hidden_states) - 2})
    tensors: dict[str, Tensor] = {}
    for index in layers:
        own = {LAYER + name: weight for name, weight in model.model.layers[index].named_parameters()}
        own |= {"input": hidden_states[index][0], "output": hidden_states[index + 1][0]}
        own["gradient"] = gradients[index + 1][0]
        # Only the size of each token's output is needed.
        own["output"] = own["output"].square().mean(1, keepdim=True).sqrt()
        tensors |= {f"{index}/{name}": tensor.detach().bfloat16() for name, tensor in own.items()}
    save_file(tensors, arguments.file, {"config": model.config.to_json_string(), "layers": json.dumps(layers)})
    print("Recorded layers", *layers)


def write_model(folder: Path, config: dict[str, Any], recorded: dict[str, Tensor]) -> None:
    """Makes a language model of one layer, whose ordinary training step gives that layer the recorded tensors.

    Token t is the t-th of the sequence, and its embedding is its recorded input. So the embedding's gradient is the
    input's. Token t is also its own label, and the head's row t is a small multiple of its recorded gradient. As many
    rows again have the opposite signs, so that all add up to zero. The logits are then near zero, and the head passes
    back the label's row alone. The last norm takes out its part along the layer's output, which in a real model is
    small, since that gradient came through norms too.
    """
    x = recorded["input"]
    tokens, width = x.shape
    rows = (recorded["gradient"].float() * recorded["output"].float() / SHRINK).bfloat16()
    weights = {name: tensor for name, tensor in recorded.items() if name.startswith(LAYER)}
    weights[EMBEDDING] = torch.cat([x, torch.zeros_like(x)])
    weights["model.norm.weight"] = torch.ones(width, dtype=torch.bfloat16)
    weights["lm_head.weight"] = torch.cat([-rows, rows])
    changes = {"num_hidden_layers": 1, "vocab_size": 2 * tokens, "tie_word_embeddings": False, "layer_types": None}
    no_special_tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | changes | no_special_tokens))
    (folder / "step.json").write_text(json.dumps({"tokens": list(range(tokens)), "labels": list(range(tokens))}))


def round_to_fp8(matrix: Tensor) -> Tensor:
    """The matrix in E4M3, under one scale that is a power of two."""
    scale = (matrix.abs().max().float() / 448).log2().ceil().exp2()
    return (matrix / scale).to(torch.float8_e4m3fn).to(matrix.dtype) * scale


def round_operands_to_fp8(linear: torch.nn.Linear) -> None:
    def round_input(_: object, inputs: tuple[Tensor]) -> Tensor:
        x = inputs[0]
        # The gradient passes the rounding unchanged.
        return round_to_fp8(x.detach()) + (x - x.detach())

    linear.weight.data = round_to_fp8(linear.weight.data)
    linear.register_forward_pre_hook(round_input)
    linear.register_full_backward_pre_hook(lambda _, gradients: (round_to_fp8(gradients[0]),))


def run_transformers(folder: Path, dtype: torch.dtype, device: str, *, fp8: bool = False) -> dict[str, Tensor]:
    """The gradients by their weights' names, and the layer's output with its gradient."""
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config).to(device)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    # RoPE's frequencies are a buffer, and stay in f32.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    if dtype == torch.float64:
        # The norms of transformers always work in f32.
        for module in model.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = lambda x, w=module.weight: torch.rms_norm(x, w.shape, w, config.rms_norm_eps)
    for module in model.model.layers[0].modules():
        if fp8 and isinstance(module, torch.nn.Linear):
            round_operands_to_fp8(module)
    outputs: list[Tensor] = []
    model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    ids = torch.arange(config.vocab_size // 2, device=device)
    logits = model(ids[None], use_cache=False).logits[0]
    outputs[0].retain_grad()
    torch.nn.functional.cross_entropy(logits.double(), ids).backward()
    tensors = {name: weight.grad for name, weight in model.named_parameters()}
    tensors |= {"output": outputs[0][0], "gradient": outputs[0].grad[0]}
    return {name: tensor.detach().double().cpu() for name, tensor in tensors.items()}


def relative_error(actual: Tensor, expected: Tensor, dim: int | None = None) -> float:
    """The relative error of the whole tensor, or with `dim=1` that of its worst row."""
    return float(((actual.view_as(expected) - expected).norm(dim=dim) / expected.norm(dim=dim)).max())


def compare_layer(index: int, folder: Path, recorded: dict[str, Tensor], device: str, dtype: str) -> bool:
    ours = {name: tensor.double() for name, tensor in load_file(folder / "gradients.safetensors").items()}
    theirs = run_transformers(folder, torch.bfloat16, device, fp8=dtype == "fp8")
    exact = run_transformers(folder, torch.float64, device)
    tokens = len(recorded["input"])
    for tensors in (ours, theirs, exact):
        tensors[EMBEDDING] = tensors[EMBEDDING][:tokens]
    change = relative_error(exact["gradient"] * SHRINK * tokens, recorded["gradient"].double())
    if not change <= MOST_CHANGE:
        sys.exit(f"Layer {index} did not get its recorded gradient: the difference is {change:.1e} of its norm.")
    largest = [float(tensor.abs().max()) for tensor in (recorded["input"], exact["output"])]
    print(f"\nLayer {index}: inputs up to {largest[0]:.1f} and outputs up to {largest[1]:.1f}, over {tokens} tokens.")
    print(f"The output's gradient differs from the recorded one by {change:.1e} of its norm.\n")
    print(f"| Relative error | Warpweave | transformers in {dtype} | Ratio |\n| --- | ---: | ---: | ---: |")
    # An outlier's row hides all others in a whole tensor's norm, so each token is also measured by itself.
    checks: list[tuple[str, str, int | None]] = []
    for label, name in (("Output", "output"), ("Input's gradient", EMBEDDING)):
        checks += [(label, name, None), (f"{label}, worst token", name, 1)]
    checks += [(f"Gradient of `{name.removeprefix(LAYER)}`", name, None) for name in exact if name.startswith(LAYER)]
    passed = True
    for label, name, dim in checks:
        error, baseline = (relative_error(tensors[name], exact[name], dim) for tensors in (ours, theirs))
        holds = error <= BOUND * baseline
        print(f"| {label} | {error:.1e} | {baseline:.1e} | {error / baseline:.2f}{'' if holds else ', too large'} |")
        passed &= holds
    return passed


def check(arguments: argparse.Namespace) -> None:
    with safe_open(arguments.file, "pt") as file:
        config, layers = (json.loads(file.metadata()[key]) for key in ("config", "layers"))
    recording: dict[int, dict[str, Tensor]] = {index: {} for index in layers}
    for key, tensor in load_file(arguments.file).items():
        index, name = key.split("/")
        recording[int(index)][name] = tensor
    device = "cuda" if arguments.device == "gpu" else "cpu"
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, with PyTorch {torch.__version__}.")
    with tempfile.TemporaryDirectory() as temporary:
        folders = {index: Path(temporary) / str(index) for index in layers}
        for index in layers:
            write_model(folders[index], config, recording[index])
        subprocess.run([arguments.example, arguments.device, arguments.dtype, *folders.values()], check=True)
        results = [compare_layer(index, folders[index], recording[index], device, arguments.dtype) for index in layers]
    if not all(results):
        sys.exit(f"An error is over {BOUND} times that of transformers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recorder = commands.add_parser("record")
    recorder.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    recorder.add_argument("--tokens", type=int, default=1024)
    recorder.add_argument(
        "--layers", type=int, nargs="+", help="default: the first, the last, and the one that adds the largest outlier"
    )
    checker = commands.add_parser("check")
    checker.add_argument("--example", default="target/release/examples/step_gradients", help="the example's path")
    checker.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    checker.add_argument("--dtype", choices=["bf16", "fp8"], default="bf16")
    for command, action in ((recorder, record), (checker, check)):
        command.add_argument("file", type=Path)
        command.set_defaults(action=action)
    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
