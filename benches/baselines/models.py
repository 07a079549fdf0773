"""PyTorch's side of `cargo bench --bench models`. It reads one request a line, and answers all but `model`.

version              PyTorch's version
model JSON           names the model that the other requests train
compile              compiles the model, and leaves the GPU's memory free
turn UNTIMED TIMED   builds the model, trains it for UNTIMED + TIMED steps and frees it; answers with a timed step's
                     microseconds, the peak bytes, and the loss and gradient norm of each of the first steps
load STEPS           builds the model, trains it for STEPS steps and keeps it on the GPU; answers with the loss and
                     gradient norm of each of the first steps
time STEPS           trains the loaded model for STEPS more steps, and answers with the microseconds of one
"""

import gc
import json
import os
import sys
import time
import traceback
from typing import Any

import torch
from decoder import DecoderTrainer
from stack import EXACT_STEPS, StackTrainer
from weights import DEVICE, CompiledOptimizer, Optimizer, StockOptimizer, UpdateRule


class Run:
    """A training run of one model, from its initial weights."""

    def __init__(self, request: dict[str, Any], *, compile_only: bool = False) -> None:
        rule = UpdateRule(**request["rule"])
        is_stock = "stock-optimizer" in request["options"]
        self.optimizer: Optimizer = (
            StockOptimizer(rule) if is_stock else CompiledOptimizer(rule, accumulates=request["microbatches"] > 1)
        )
        self.trainer = (
            DecoderTrainer(request, self.optimizer, compile_only=compile_only)
            if "config" in request
            else StackTrainer(request, self.optimizer)
        )
        self.steps = 0
        self.metrics: list[torch.Tensor] = []

    def train(self, steps: int) -> float:
        """Returns the time at which the last step ended."""
        for _ in range(steps):
            loss = self.trainer.step(self.steps)
            if self.steps < EXACT_STEPS:
                self.metrics += [loss, self.optimizer.gradient_norm()]
            self.steps += 1
        if not loss.isfinite().item():
            raise RuntimeError("the loss is not finite")
        return time.perf_counter()

    def microseconds(self, untimed: int, timed: int) -> float:
        start = self.train(untimed)
        return 1e6 * (self.train(timed) - start) / timed


def turn(request: dict[str, Any], untimed: int, timed: int) -> list[float]:
    run = Run(request)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    microseconds = run.microseconds(untimed, timed)
    return [microseconds, torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0, *map(float, run.metrics)]


def main() -> None:
    # Whatever PyTorch prints goes to standard error, so that it is never taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    request: dict[str, Any] = {}
    loaded: Run | None = None
    for line in sys.stdin:
        verb, _, rest = line.strip().partition(" ")
        answer: list[object] = ["ok"]
        try:
            if verb == "version":
                answer.append(torch.__version__)
            elif verb == "model":
                request = json.loads(rest)
                continue
            elif verb == "compile":
                Run(request, compile_only=True).train(1)
                answer.append("compiled")
            elif verb == "turn":
                answer += turn(request, *map(int, rest.split()))
            elif verb == "load":
                loaded = Run(request)
                loaded.train(int(rest))
                answer += map(float, loaded.metrics)
            elif verb == "time" and loaded:
                answer.append(loaded.microseconds(1, int(rest)))
            else:
                raise ValueError(f"{verb} is not a request")
        except Exception as error:
            traceback.print_exc()
            answer = ["error", repr(error).splitlines()[0][:300]]
        if verb != "time":
            gc.collect()
            torch.cuda.empty_cache()
        print(*answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
