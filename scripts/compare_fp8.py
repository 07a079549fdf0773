"""Train one model from random weights in FP8, and in bf16 with two seeds, and compare the held-out losses.

It writes fp8_curves.csv and fp8_curves.svg. It exits with 1 unless FP8's last loss is within 1% of that of bf16 with
the same seed, or within the difference between the two bf16 seeds. A run that has finished in the folder is not
repeated. It needs matplotlib.
"""

import argparse
import csv
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The model has 302 million weights, half of them in the blocks.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
# Each run's name, type and seed.
RUNS = [("fp8", "fp8", 0), ("bf16", "bf16", 0), ("bf16_seed_1", "bf16", 1)]
BOUND = 0.01


@dataclass
class Curve:
    """A run's figures, by step. The time is that of the steps so far, without the evaluations."""

    name: str
    seconds: dict[int, float]
    loss: dict[int, float]
    held_out_loss: dict[int, float]

    @staticmethod
    def read(folder: Path) -> "Curve":
        def column(file: str, name: str) -> dict[int, float]:
            rows = csv.DictReader((folder / file).read_text().splitlines())
            return {int(row["step"]): float(row[name]) for row in rows}

        totals = itertools.accumulate(column("metrics.csv", "step_ms").values(), initial=0.0)
        seconds = {step: total / 1e3 for step, total in enumerate(totals)}
        return Curve(folder.name, seconds, column("metrics.csv", "loss"), column("eval.csv", "loss"))


def train(arguments: argparse.Namespace, name: str, dtype: str, seed: int) -> Curve:
    folder: Path = arguments.folder / name
    steps: int = arguments.steps
    flags = (
        f"--dtype {dtype} --seed {seed} --seq-len {arguments.seq_len} --batch {arguments.batch} --steps {steps} "
        f"--lr 6e-4 --lr-warmup {steps // 10} --eval-every {max(steps // 7, 1)}"
    )
    settings = ["--data", arguments.data, "--eval-data", arguments.eval_data, *flags.split()]
    finished = folder / "finished.json"
    if not finished.exists():
        files = ["--model", arguments.folder / "config.json", "--output-dir", folder]
        if status := subprocess.run([arguments.runtime, "train", *files, *settings]).returncode:
            sys.exit(status)
        finished.write_text(json.dumps(settings))
    elif json.loads(finished.read_text()) != settings:
        sys.exit(f"{folder} holds a run with other settings, which are in {finished.name}: use another folder")
    return Curve.read(folder)


def write_table(path: Path, curves: list[Curve]) -> None:
    with path.open("w") as file:
        print("run,step,seconds,loss,held_out_loss", file=file)
        for curve in curves:
            for step, seconds in curve.seconds.items():
                losses = (
                    f"{column[step]:.5f}" if step in column else "" for column in (curve.loss, curve.held_out_loss)
                )
                print(curve.name, step, f"{seconds:.3f}", *losses, sep=",", file=file)


def draw(path: Path, curves: list[Curve]) -> None:
    """Plots the held-out losses. The untrained model's is left out, since it would flatten the rest."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for curve in curves:
        steps, losses = zip(*((step, loss) for step, loss in curve.held_out_loss.items() if step > 0), strict=True)
        by_step.plot(steps, losses, ".-", label=curve.name, linewidth=1.2)
        by_time.plot([curve.seconds[step] for step in steps], losses, ".-", linewidth=1.2)
    by_step.set(xlabel="Step", ylabel="Held-out loss")
    by_step.legend()
    by_time.set(xlabel="Seconds of training")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "curve"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", required=True, help="what `runtime tokenize` wrote, with SmolLM2's tokenizer")
    parser.add_argument("--eval-data", required=True, help="the same for the held-out text")
    parser.add_argument("--runtime", default="runtime", help="the command's path")
    for flag, default in (("--steps", 1526), ("--batch", 32), ("--seq-len", 1024)):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (arguments.folder / "config.json").write_text(json.dumps(CONFIG))

    curves = [train(arguments, *run) for run in RUNS]
    write_table(arguments.folder / "fp8_curves.csv", curves)
    draw(arguments.folder / "fp8_curves.svg", curves)
    last = arguments.steps
    for curve in curves:
        print(f"{curve.name}: held-out loss {curve.held_out_loss[last]:.4f} after {curve.seconds[last]:.1f} s")
    fp8, bf16, other_seed = (curve.held_out_loss[last] for curve in curves)
    print(f"FP8 differs from bf16 by {fp8 / bf16 - 1:+.2%}, and the other seed by {other_seed / bf16 - 1:+.2%}")
    if not abs(fp8 - bf16) <= max(BOUND * bf16, abs(other_seed - bf16)):
        sys.exit("That is over the bound")


if __name__ == "__main__":
    main()
