"""Train one model from the same weights and batches in Warpweave and in transformers, and compare the losses.

  prepare FOLDER --model SOURCE --data FILE...   tokenises the text, and saves the first weights and the settings
  warpweave FOLDER                               trains for all of the steps
  transformers FOLDER                            trains for the steps that are compared
  compare FOLDER                                 writes curve.csv and curve.svg, and exits with 1 if the losses differ

The two runs do not depend on each other, so they may run at once. It needs torch, transformers, numpy and matplotlib.
"""

import argparse
import csv
import json
import math
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
CLIP = 1.0
SEED = 0
IGNORED = -100
# A smoothed loss is the mean of this many steps, up to and including its own.
WINDOW = 20
BOUND = 0.01

Integers = NDArray[np.int64]
Losses = NDArray[np.float64]


@dataclass
class Settings:
    """What both runs share. Each is a flag of `prepare`."""

    seq_len: int = 1024
    batch: int = 32
    steps: int = 3100
    compared_steps: int = 300
    lr: float = 6e-4
    lr_warmup: int = 300
    dtype: str = "bf16"

    @staticmethod
    def load(folder: Path) -> "Settings":
        return Settings(**json.loads((folder / "settings.json").read_text()))

    def learning_rate(self, step: int) -> float:
        """Linear warm-up, and then cosine decay to 0. `step` is counted from 0."""
        if step < self.lr_warmup:
            return self.lr * (step + 1) / self.lr_warmup
        return self.lr * (1 + math.cos(math.pi * (step - self.lr_warmup) / (self.steps - self.lr_warmup))) / 2


def mix(state: int) -> int:
    """One step of SplitMix64."""
    bits = (state + 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def sequence_at(position: int, count: int) -> int:
    """The shuffle of runtime/train/text/order.rs."""
    epoch, index = divmod(position, count)
    key = mix(mix(SEED) ^ epoch)
    half_bits = max(((count - 1).bit_length() + 1) // 2, 1)
    while True:
        left, right = divmod(index, 1 << half_bits)
        for turn in range(8):
            left, right = right, left ^ mix(key ^ turn << 32 ^ right) % (1 << half_bits)
        index = left << half_bits | right
        if index < count:
            return index


class Corpus:
    """The files of `runtime tokenize`, packed as docs/language-models.md describes."""

    def __init__(self, prefix: Path, length: int) -> None:
        index = prefix.with_suffix(".idx").read_bytes()
        lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), offset=34)
        self.ids = np.memmap(prefix.with_suffix(".bin"), {4: "<i4", 8: "<u2"}[index[17]], "r")
        self.bounds = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        self.length = length
        self.count = math.ceil((len(self.ids) - 1) / length)

    def sequence(self, number: int) -> Integers:
        """Three rows: the tokens, their labels and their positions. Padding is a document with no labels."""
        places = np.arange(number * self.length, (number + 1) * self.length + 1)
        is_text = places < len(self.ids)
        ids = np.where(is_text, self.ids[places.clip(max=len(self.ids) - 1)].astype(np.int64), 0)
        starts = self.bounds[self.bounds.searchsorted(places, "right") - 1]
        positions = places - starts.clip(min=places[0])
        labels = np.where(is_text & (positions > 0), ids, IGNORED)
        return np.stack([ids[:-1], labels[1:], positions[:-1]])

    def batch(self, step: int, sequences: int) -> Integers:
        positions = range(step * sequences, (step + 1) * sequences)
        return np.stack([self.sequence(sequence_at(position, self.count)) for position in positions], axis=1)


def prepare(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    if not (WINDOW <= settings.compared_steps <= settings.steps and settings.lr_warmup < settings.steps):
        sys.exit(f"--compared-steps must be from {WINDOW} to --steps, and --lr-warmup under --steps")
    folder.mkdir(parents=True)
    model = ["--model", arguments.model, *(["--tokenizer", arguments.tokenizer] if arguments.tokenizer else [])]
    run([arguments.runtime, "tokenize", *model, "--data", *arguments.data, "--out", folder / "tokens"])
    # A run in f32 exports its weights unrounded.
    export = f"--steps 0 --seq-len 16 --batch 1 --seed {SEED} --dtype f32 --optimizer sgd --device cpu".split()
    run([arguments.runtime, "train", *model, "--data", folder / "tokens", *export, "--save", folder / "start"])
    (folder / "settings.json").write_text(json.dumps(asdict(settings)))


def run(command: list[str | Path]) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def train_warpweave(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    settings = Settings.load(folder)
    flags = (
        f"--seq-len {settings.seq_len} --batch {settings.batch} --steps {settings.steps} --dtype {settings.dtype} "
        f"--lr {settings.lr} --lr-warmup {settings.lr_warmup} --lr-decay-steps {settings.steps - settings.lr_warmup} "
        f"--betas {BETAS[0]},{BETAS[1]} --weight-decay {WEIGHT_DECAY} --clip {CLIP} --seed {SEED}"
    )
    files: list[str | Path] = ["--model", folder / "start", "--data", folder / "tokens"]
    run([arguments.runtime, "train", *files, *flags.split(), "--output-dir", folder / "warpweave"])


def train_transformers(arguments: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    folder: Path = arguments.folder
    settings = Settings.load(folder)
    corpus = Corpus(folder / "tokens", settings.seq_len)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder / "start", dtype=torch.float32).to(device).train()
    weights = list(model.parameters())
    matrices = {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": WEIGHT_DECAY}
    vectors = {"params": [weight for weight in weights if weight.dim() == 1], "weight_decay": 0.0}
    optimizer = torch.optim.AdamW([matrices, vectors], betas=BETAS, fused=True)

    def summed_loss(hidden: Any, labels: Any) -> Any:
        logits = model.lm_head(hidden).float().flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction="sum")

    head = torch.compile(summed_loss, dynamic=False) if arguments.compile else summed_loss
    for layer in model.model.layers if arguments.compile else []:
        layer.compile(dynamic=False)

    (folder / "transformers").mkdir(exist_ok=True)
    began = time.monotonic()
    with (folder / "transformers/metrics.csv").open("w", buffering=1) as file:
        print("step,loss,grad_norm", file=file)
        for step in range(settings.compared_steps):
            batch = corpus.batch(step, settings.batch)
            targets = int((batch[1] != IGNORED).sum())
            total = torch.zeros((), device=device)
            for microbatch in torch.from_numpy(batch).to(device).chunk(arguments.microbatches, dim=1):
                ids, labels, positions = microbatch.contiguous()
                with torch.autocast(device, torch.bfloat16, enabled=settings.dtype != "f32"):
                    # With no mask and no cache, transformers keeps documents apart where the positions start again.
                    hidden = model.model(ids, position_ids=positions, use_cache=False).last_hidden_state
                    loss = head(hidden, labels) / targets
                loss.backward()
                total += loss.detach()
            norm = torch.nn.utils.clip_grad_norm_(weights, CLIP)
            for group in optimizer.param_groups:
                group["lr"] = settings.learning_rate(step)
            optimizer.step()
            optimizer.zero_grad()
            print(step + 1, total.item(), norm.item(), sep=",", file=file)
            if step % WINDOW == 0:
                seconds = time.monotonic() - began
                print(f"transformers: step {step + 1}, loss {total.item():.4f}, {seconds:.0f} s", flush=True)


def read_losses(folder: Path, least: int) -> Losses:
    with (folder / "metrics.csv").open() as file:
        losses = np.array([float(row["loss"]) for row in csv.DictReader(file)])
    if len(losses) < least:
        sys.exit(f"{folder} has {len(losses)} steps, and {least} are compared")
    return losses


def smoothed(losses: Losses) -> Losses:
    return np.array([losses[max(end - WINDOW, 0) : end].mean() for end in range(1, len(losses) + 1)])


def draw(path: Path, ours: Losses, theirs: Losses, differences: Losses, step_tokens: int) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    whole, start = figure.subplots(1, 2, width_ratios=[3, 2])
    for losses, label, style in ((ours, "Warpweave", "-"), (theirs, "transformers", "--")):
        whole.plot(np.arange(1, len(losses) + 1) * step_tokens / 1e6, losses, style, label=label, linewidth=1.2)
    whole.set(xlabel="Millions of tokens", ylabel=f"Loss, as the mean of {WINDOW} steps")
    whole.legend()
    start.axhspan(-100 * BOUND, 100 * BOUND, color="0.92")
    start.plot(np.arange(1, len(differences) + 1), 100 * differences, linewidth=1.2)
    start.set(xlabel="Step", ylabel="Difference from transformers, %")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "curve"}):
        figure.savefig(path, metadata={"Date": None})


def compare(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    settings = Settings.load(folder)
    count = settings.compared_steps
    step_tokens = settings.batch * settings.seq_len
    raw = [read_losses(folder / side, count) for side in ("warpweave", "transformers")]
    ours, theirs = map(smoothed, raw)
    differences = ours[:count] / theirs - 1
    with (folder / "curve.csv").open("w") as file:
        print("step,tokens,loss,transformers_loss,smoothed_loss,transformers_smoothed_loss", file=file)
        for step in range(len(ours)):
            cells = (f"{column[step]:.5f}" if step < len(column) else "" for column in (*raw, ours, theirs))
            print(step + 1, (step + 1) * step_tokens, *cells, sep=",", file=file)
    draw(folder / "curve.svg", ours, theirs, differences, step_tokens)

    text_tokens = len(Corpus(folder / "tokens", settings.seq_len).ids)
    worst = abs(differences).max()
    print(f"Warpweave ran {len(ours)} of {settings.steps} steps: {len(ours) * step_tokens:,} tokens of {text_tokens:,}")
    print(f"Its smoothed loss fell from {ours[0]:.4f} to {ours[-1]:.4f}")
    print(f"At step {count} it is {ours[count - 1]:.4f}, and that of transformers is {theirs[-1]:.4f}")
    print(f"The largest difference is {worst:.2e} of the loss, at step {abs(differences).argmax() + 1}")
    print(f"Without smoothing it is {abs(raw[0][:count] / raw[1] - 1).max():.2e}")
    if not worst <= BOUND:
        sys.exit(f"That is over the bound of {BOUND}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for action in (prepare, train_warpweave, train_transformers, compare):
        parsers[action] = commands.add_parser(action.__name__.removeprefix("train_"))
        parsers[action].add_argument("folder", type=Path)
        parsers[action].set_defaults(action=action)
    for action in (prepare, train_warpweave):
        parsers[action].add_argument("--runtime", default="runtime", help="the command's path")
    parsers[prepare].add_argument("--model", required=True, help="a model, or a config.json for random weights")
    parsers[prepare].add_argument("--tokenizer", help="in place of the model's")
    parsers[prepare].add_argument("--data", required=True, nargs="+", help="text files")
    for name, default in asdict(Settings()).items():
        flag = "--" + name.replace("_", "-")
        parsers[prepare].add_argument(flag, type=type(default), default=default, help=f"default: {default}")
    parsers[train_transformers].add_argument("--microbatches", type=int, default=1, help="more take less memory")
    parsers[train_transformers].add_argument("--compile", action="store_true", help="compile the layers and the loss")
    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
