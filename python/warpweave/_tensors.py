"""Checks PyTorch's tensors, and describes them and their device to the extension module."""

import functools
import math

import torch
from torch import Tensor

from ._native import ElementType, NativeDevice

# The address, rows, columns, row stride and type of a matrix, and the tensor that owns it.
Matrix = tuple[int, int, int, int, ElementType, Tensor]

FLOATS = (torch.bfloat16, torch.float32)
_ELEMENT_TYPES = {
    torch.bfloat16: ElementType.Bf16,
    torch.float32: ElementType.F32,
    torch.int32: ElementType.U32,
    torch.float8_e4m3fn: ElementType.Fp8,
}


def matrix(tensor: Tensor, dims: int = 1) -> Matrix:
    """A tensor as a row-major matrix, whose columns are its last `dims` dimensions.

    It is copied if no such view exists, or if a copy would suit the kernels that need rows aligned to 16 bytes. So the
    strides never change a result. A new contiguous tensor is never copied, and so can be written to.
    """
    shape = tensor.shape
    cols = shape[-1] if dims == 1 else math.prod(shape[-dims:])
    rows = tensor.numel() // cols if cols else math.prod(shape[:-dims])
    stride = cols
    usable = tensor.is_contiguous()
    if not usable:
        tensor = tensor.reshape(rows, cols)
        stride, step = tensor.stride()
        usable = step == 1 and stride >= cols and (stride % 8 == 0 or cols % 8 != 0)
    address = tensor.data_ptr()
    if not usable or address % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        address = tensor.data_ptr()
        stride = cols
    return address, rows, cols, stride, _ELEMENT_TYPES[tensor.dtype], tensor


def optional_matrix(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else matrix(tensor)


def column(vector: Tensor) -> Matrix:
    """A vector of 32-bit numbers as a dense matrix of one column."""
    vector = vector.contiguous()
    return vector.data_ptr(), vector.numel(), 1, 1, _ELEMENT_TYPES[vector.dtype], vector


def signed_column(integers: Tensor) -> Matrix:
    """int32 or int64 values as a dense matrix of 32-bit words, with one value in each row."""
    integers = integers.contiguous()
    words = integers.element_size() // 4
    return integers.data_ptr(), integers.numel(), words, words, ElementType.U32, integers


def is_transposed(tensor: Tensor) -> bool:
    """Whether its last two dimensions are the transpose of a row-major matrix."""
    return not tensor.is_contiguous() and tensor.stride(-2) == 1 and tensor.stride(-1) > 1


@functools.cache
def _native_device(device: torch.device, stream: int) -> NativeDevice:
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    if device.type == "cuda":
        return NativeDevice.gpu(allocate, device.index, stream)
    if device.type == "cpu":
        return NativeDevice.cpu(allocate)
    raise NotImplementedError(f"Warpweave runs on cuda and cpu, and not on {device.type}")


def device_of(tensor: Tensor) -> NativeDevice:
    """A tensor's device, with the stream that is current there now."""
    device = tensor.device
    # torch.cuda.current_stream takes several microseconds. This is the call that torch.compile's kernels make.
    return _native_device(device, torch._C._cuda_getCurrentRawStream(device.index) if tensor.is_cuda else 0)


def check_alike(name: str, first: Tensor, *others: Tensor | None) -> None:
    dtype = first.dtype
    device = first.device
    for other in others:
        if other is not None and other.dtype != dtype:
            raise TypeError(f"{name} takes tensors of one dtype, but got {dtype} and {other.dtype}")
        if other is not None and other.device != device:
            raise ValueError(f"{name} takes tensors on one device, but got {device} and {other.device}")


def check_floats(name: str, first: Tensor, *others: Tensor | None) -> None:
    """Raises unless the tensors share a device, and a dtype that the kernels compute on."""
    if first.dtype not in FLOATS:
        raise TypeError(f"{name} does not support {first.dtype}: use torch.bfloat16 or torch.float32")
    check_alike(name, first, *others)


def check_integers(name: str, integers: Tensor, beside: Tensor) -> None:
    if integers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be torch.int32 or torch.int64, and not {integers.dtype}")
    if integers.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} with the other tensors, and not on {integers.device}")


def check_weight(name: str, x: Tensor, weight: Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{name} takes an input of [..., in] and a weight of [out, in], "
            f"but got {list(x.shape)} and {list(weight.shape)}"
        )


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would pass it to a GEMM."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor
