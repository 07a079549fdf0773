"""The extension module, built from python/src. It trusts every address that it is given."""

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias, final

from torch import Tensor

VERSION: str

@final
class ElementType:
    F32: ClassVar[ElementType]
    Bf16: ClassVar[ElementType]
    U32: ClassVar[ElementType]
    Fp8: ClassVar[ElementType]

@final
class GemmLayout:
    Forward: ClassVar[GemmLayout]  # a b^T
    InputGradient: ClassVar[GemmLayout]  # a b
    WeightGradient: ClassVar[GemmLayout]  # a^T b

# The address, rows, columns, row stride and type of a matrix, and the tensor that owns it.
_Matrix: TypeAlias = tuple[int, int, int, int, ElementType, Tensor]
# An FP8 matrix's values and scales.
_ScaledMatrix: TypeAlias = tuple[_Matrix, _Matrix]
# Q, K, V, the documents' bounds, the number of equal documents if there are no bounds, the heads' width, the scale, the
# output and the log-sums.
_AttentionOperands: TypeAlias = tuple[_Matrix, _Matrix, _Matrix, _Matrix | None, int, int, float, _Matrix, _Matrix]
# The timeout in seconds, whether to wait for other ranks, and whether to move data.
_FusedOptions: TypeAlias = tuple[float, bool, bool]

def fp8_row_layout(cols: int) -> tuple[int, int]:
    """Where the scales start in a row of an FP8 matrix's storage, and the row's length, both in f32."""

@final
class NativeDevice:
    """The CPU, or one stream of a GPU. `allocate` takes a number of bytes, for an operation's temporary memory."""

    @staticmethod
    def cpu(allocate: Callable[[int], Tensor]) -> NativeDevice: ...
    @staticmethod
    def gpu(allocate: Callable[[int], Tensor], ordinal: int, stream: int) -> NativeDevice: ...
    def linear(
        self,
        layout: GemmLayout,
        a: _Matrix,
        b: _Matrix,
        out: _Matrix,
        bias: _Matrix | None,
        *,
        gelu: bool = False,
        before_gelu: _Matrix | None = None,
    ) -> None: ...
    def linear_fp8(self, a: _ScaledMatrix, b: _ScaledMatrix, out: _Matrix) -> None: ...
    def experts(self, layout: GemmLayout, a: _Matrix, b: _Matrix, out: _Matrix, counts: _Matrix) -> None: ...
    def attention(self, operands: _AttentionOperands) -> None: ...
    def attention_backward(self, operands: _AttentionOperands, d_out: _Matrix, d_qkv: Sequence[_Matrix]) -> None: ...
    def linear_cross_entropy(
        self,
        x: _Matrix,
        w: _Matrix,
        labels: _Matrix,
        ignore_index: int,
        mean: bool,
        loss: _Matrix,
        dx: _Matrix | None,
        dw: _Matrix | None,
    ) -> None: ...

@final
class NativeGroup:
    """This process's rank in the group that `all_gather` connects. The constructor and `reserve` are collective."""

    def __new__(cls, ordinal: int, rank: int, size: int, all_gather: Callable[[bytes], list[bytes]]) -> NativeGroup: ...
    def check(self) -> None:
        """Raises `TimeoutError` if an earlier operation timed out. It does not wait for the GPU."""

    def has_room(self, rows: int, cols: int) -> bool:
        """Whether a workspace exists for a shard of `rows` x `cols` on each rank."""

    def reserve(self, rows: int, cols: int) -> None:
        """Allocates a workspace for a shard of `rows` x `cols` on each rank."""

    def all_gather_linear(
        self,
        device: NativeDevice,
        options: _FusedOptions,
        layout: GemmLayout,
        x: _Matrix,
        gathered: _Matrix,
        weights: Sequence[tuple[_Matrix, _Matrix]],
    ) -> None: ...
    def linear_reduce_scatter(
        self, device: NativeDevice, options: _FusedOptions, layout: GemmLayout, x: _Matrix, w: _Matrix, out: _Matrix
    ) -> None: ...
    def all_gather_linear_fp8(
        self,
        device: NativeDevice,
        options: _FusedOptions,
        x: _Matrix,
        gathered: _Matrix,
        cols: int,
        weights: Sequence[tuple[_ScaledMatrix, _Matrix]],
    ) -> None: ...
    def linear_reduce_scatter_fp8(
        self, device: NativeDevice, options: _FusedOptions, x: _ScaledMatrix, w: _ScaledMatrix, out: _Matrix
    ) -> None: ...
