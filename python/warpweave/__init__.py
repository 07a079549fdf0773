"""Warpweave's GPU kernels and fused operations, for PyTorch. All of them are bitwise deterministic.

Importing this also lets transformers' models take `attn_implementation="warpweave"`.
"""

import importlib

import wrapt

from ._attention import attention
from ._experts import grouped_linear
from ._fused import (
    fused_allgather_and_linear,
    fused_linear_and_reducescatter,
    sequence_parallel_leading_matmul,
    sequence_parallel_trailing_matmul,
)
from ._head import linear_cross_entropy
from ._linear import linear
from ._native import VERSION

__version__ = VERSION
__all__ = [
    "attention",
    "fused_allgather_and_linear",
    "fused_linear_and_reducescatter",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "sequence_parallel_leading_matmul",
    "sequence_parallel_trailing_matmul",
]


def _register_with_transformers(_: object) -> None:
    # Earlier versions lack what we import, and their own import must not fail because of us.
    if int(importlib.import_module("transformers").__version__.split(".")[0]) >= 5:
        importlib.import_module("._transformers", __name__)


# transformers is optional and takes seconds to import, so we register with it only once the program has imported it.
wrapt.register_post_import_hook(_register_with_transformers, "transformers.modeling_utils")
