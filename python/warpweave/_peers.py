"""Connects the ranks of a process group through each other's GPU memory, at the group's first fused operation."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._native import NativeGroup


def group_named(name: Any) -> dist.ProcessGroup:
    """An op cannot take a process group, so it takes the group's name."""
    return dist.distributed_c10d._resolve_process_group(name)


class _RankFailedError(Exception):
    pass


class Peers:
    """This rank's peer-memory connection to one group. All ranks use it or all fall back, since a mixture hangs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._native: NativeGroup | None = None
        # Why peer memory is unavailable, once any rank has failed to set it up.
        self._failure: str | None = None
        # What the group's own collective raised. The extension module passes on only its text.
        self._collective_error: BaseException | None = None
        self._warned: set[str] = set()

    def connect(self, x: Tensor, weights: Sequence[Tensor], rows: int, cols: int) -> NativeGroup | None:
        """The connection, with room for `rows` x `cols` on each rank, or None to use the group's collectives."""
        self._check()
        if not x.is_cuda:
            reason: str | None = f"the tensors are on the {x.device.type}"
        elif x.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
            reason = f"the tensors are {x.dtype}, and not torch.bfloat16"
        elif any(side % 8 or not side for weight in weights for side in weight.shape):
            reason = "a weight's sides are not both multiples of 8"
        else:
            if self._failure is None and (self._native is None or not self._native.has_room(rows, cols)):
                with torch.cuda.device(x.device):
                    self._reserve(x.device.index, rows, cols)
            reason = self._failure
        if reason is None:
            return self._native
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"Warpweave uses the group's own collectives, with no overlap: {reason}", stacklevel=1)
        return None

    def _check(self) -> None:
        try:
            if self._native is not None:
                self._native.check()
        except TimeoutError as error:
            ranks = dist.get_process_group_ranks(group_named(self._name))
            raise TimeoutError(f"{error}. The group has the global ranks {ranks}.") from None

    def _reserve(self, ordinal: int, rows: int, cols: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a fused operation must run once at its largest size before a CUDA graph captures it")
        shapes = [shape.decode() for shape in self.all_gather(f"{rows} x {cols}".encode())]
        if len(set(shapes)) > 1:
            raise ValueError(f"every rank must gather or keep a matrix of one shape, but they have {shapes}")

        def reserve() -> None:
            if self._native is None:
                group = group_named(self._name)
                self._native = NativeGroup(ordinal, group.rank(), group.size(), self.all_gather)
            self._native.reserve(rows, cols)

        self.run_on_all_ranks(reserve)

    def run_on_all_ranks(self, step: Callable[[], None]) -> str | None:
        """Runs a step that calls `all_gather`. If it fails on any rank, every rank returns the same reason.

        A rank that fails sends its reason in place of its next message, so no other is left waiting for it.
        """
        try:
            step()
            self.all_gather(b"")
        except (RuntimeError, ValueError, _RankFailedError) as error:
            if self._collective_error is not None:
                raise self._collective_error from None
            if self._failure is None:
                with contextlib.suppress(_RankFailedError):
                    self.all_gather(f"peer memory failed on rank {dist.get_rank()}: {error}")
        return self._failure

    def all_gather(self, message: bytes | str) -> list[bytes]:
        """Gathers every rank's bytes. A rank that has failed sends its reason as a string, and then all ranks raise."""
        group = group_named(self._name)
        messages: list[Any] = [None] * group.size()
        self._collective_error = None
        try:
            with torch.inference_mode(False):
                dist.all_gather_object(messages, message, group=group)
        except BaseException as error:
            self._collective_error = error
            raise
        self._failure = next((message for message in messages if isinstance(message, str)), None)
        if self._failure is not None:
            raise _RankFailedError(self._failure)
        return messages


# A destroyed group's name can be reused, so the key is the group itself.
_PEERS: weakref.WeakKeyDictionary[dist.ProcessGroup, Peers] = weakref.WeakKeyDictionary()


def peers_of(name: str) -> Peers:
    group = group_named(name)
    return _PEERS.get(group) or _PEERS.setdefault(group, Peers(name))
