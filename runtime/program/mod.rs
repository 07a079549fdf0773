//! A step as data: one [`Program`] a rank, and what can be worked out from it. Nothing here knows a device.

mod arena;
mod builder;
mod check;
mod collective;
mod fused;
mod kernel;
mod mesh;
mod program;
mod rewrite;
mod shapes;
mod streams;
mod training_shapes;

pub use arena::Arena;
pub use builder::Builder;
pub use check::{Chain, check, check_chains};
pub use collective::{Collective, Operation, Transfer};
pub use fused::{Fused, Piece};
pub use gpu_kernels::gemm::Layout;
pub use gpu_kernels::matrix::{DType, Mat};
pub use gpu_kernels::operands::Access;
pub use gpu_kernels::pointwise::Function;
pub use gpu_kernels::random::Draw;
pub use kernel::{Epilogue, Gemm, Kernel, Over};
pub use mesh::{Axis, Group, Mesh};
pub use program::{Buffer, Op, Phase, Program, Tag, View, Work};
pub use streams::{StreamKind, StreamOrder};
pub use training_shapes::padded_rows;
