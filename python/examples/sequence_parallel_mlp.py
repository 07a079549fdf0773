"""Trains an MLP whose tokens and hidden features are both divided among the ranks.

torchrun --standalone --nproc-per-node 2 python/examples/sequence_parallel_mlp.py
"""

import argparse
import os

import torch
import torch.distributed as dist

# torch.optim would import this module later. Imported while a process group exists, it keeps that group alive, and
# gloo's threads can then abort the process as Python exits.
import torch.distributed.nn
from torch import Tensor, nn

from warpweave import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

WIDTH = 64
HIDDEN_PER_RANK = 128
TOKENS_PER_RANK = 256
STEPS = 100


class SequenceParallelMlp(nn.Module):
    """Takes and returns this rank's tokens. In between, the rank has its own hidden features of every token."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.up = nn.Parameter(torch.randn(WIDTH, HIDDEN_PER_RANK) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(HIDDEN_PER_RANK, WIDTH) * (HIDDEN_PER_RANK * group.size()) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        [hidden] = sequence_parallel_leading_matmul(x, [self.up], fuse=True, process_group=self.group)
        hidden = nn.functional.gelu(hidden)
        return sequence_parallel_trailing_matmul(hidden, self.down, fuse=True, process_group=self.group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    group = dist.group.WORLD
    assert group is not None

    torch.manual_seed(group.rank())
    model = SequenceParallelMlp(group).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, STEPS + 1):
        x = torch.randn(TOKENS_PER_RANK, WIDTH, device=device)
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        # This is the rank's part of the mean over all tokens. No weight is replicated, so no gradient is all-reduced.
        loss = nn.functional.mse_loss(y.float(), x.flip(1).sin()) / group.size()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if group.rank() == 0:
                print(f"step {step:3}  loss {total.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
