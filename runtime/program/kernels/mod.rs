//! The kernels: what a rank runs by itself.
//!
//! A kernel is a struct of operands that implements `KernelOp`, and a name in the list below. `M` is how it names
//! a matrix: a [`super::View`] in a program, or a [`Mat`] once the matrix has an address.

mod attention;
pub(crate) mod checks;
mod cross_entropy;
mod embedding;
mod epilogue;
mod gemm;
mod host_gemm;
pub(crate) mod host_math;
mod host_memory;
mod host_rows;
mod launch;
mod norm;
mod optimizer;
mod permute;
mod quantize;
mod quantizing_gemm;
mod random;
mod reduce;
mod rope;
mod routing;
mod signed;

pub use attention::{Attention, AttentionBackward, AttentionTiles};
pub use embedding::{EmbeddingGradient, embedding_workspace};
pub use epilogue::{Epilogue, Pointwise};
pub use gemm::Gemm;
pub use gpu_kernels::attention::tiles::Packing;
pub use gpu_kernels::control::{StepControl, UpdateExpertLoad};
pub use gpu_kernels::cross_entropy::{
    CrossEntropy, CrossEntropyGradient, CrossEntropyLoss, IGNORED, LogitStatistics, STATISTICS,
};
pub use gpu_kernels::embedding::Embedding;
pub use gpu_kernels::fp8::Quantized;
pub use gpu_kernels::norm::Norm;
pub use gpu_kernels::rope::{NormRope, NormRopeGradient, Rope, Rotation};
pub use gpu_kernels::routing::choose::{ExpertWeighting, Route, RouteBackward};
pub use gpu_kernels::routing::{
    regroup::Regroup,
    sort::Sort,
    spread::{PackChoices, UnpackBackward},
};
pub use gpu_kernels::signed::{ExpertCounts, ScaledLoss, Targets};
pub use host_memory::{HostMemory, POISON};
pub use launch::LaunchList;
pub use norm::NormGradient;
pub use optimizer::{AdamW, Sgd};
pub use permute::{Pack, Unpack};
pub use quantize::{FP8_ALIGNMENT, Fp8Scaling, Fp8Shape, Quantize, require_fp8_kernels};
pub use quantizing_gemm::QuantizingGemm;
pub use random::Normal;
pub use reduce::{Over, SquaredError, Sum, SumRanks, sum_in_order};
pub use rope::{RopeFrequencies, RopeScaling, RopeTable};
pub use routing::padded_rows;

use super::{Access, Mat};
use crate::Result;

/// What each kernel implements, in addition to the `map` method that lists the matrices that it reads and writes.
trait KernelOp {
    /// Its name in messages and traces.
    fn name(&self) -> &'static str;

    /// Checks shapes and types. The other methods, and the device code, trust them.
    fn validate(&self) -> Result<()>;

    /// Its cost, given that of one pass over each operand.
    fn cost(&self, one_pass: Cost) -> Cost {
        one_pass
    }

    /// Its twin on the CPU, which rounds where the GPU rounds and takes long sums in f64.
    fn run_on_cpu(&self, memory: &mut HostMemory);

    /// Adds its launches on the GPU, in order.
    fn launch(&self, launches: &mut impl LaunchList) -> Result<()>;
}

/// What `runtime plan` charges for a kernel: the longer of its arithmetic and its memory traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// The FLOPs on the tensor cores.
    pub flops: f64,
    /// The bytes read from and written to the GPU's memory.
    pub bytes: f64,
    /// Whether these figures are for buffers of routed tokens, of which a step fills only a part.
    pub routed: bool,
}

/// The total bytes of a matrix's elements, without the gaps between its rows.
fn bytes(mat: &Mat) -> f64 {
    mat.rows as f64 * mat.cols as f64 * mat.dtype.bytes() as f64
}

macro_rules! kernels {
    ($($name:ident),* $(,)?) => {
        /// Any kernel.
        #[derive(Clone, Debug, PartialEq)]
        #[expect(clippy::large_enum_variant, reason = "clippy takes `M` for empty, and so sees only RoPE's frequencies")]
        pub enum Kernel<M> {
            $($name($name<M>),)*
        }

        $(impl<M> From<$name<M>> for Kernel<M> {
            fn from(kernel: $name<M>) -> Self {
                Self::$name(kernel)
            }
        })*

        impl<M: Copy> Kernel<M> {
            /// The same kernel with every matrix passed through `f`. The streams' waits and the arena's layout are
            /// derived from the accesses that this reports.
            pub fn map<N>(&self, f: impl FnMut(M, Access) -> N) -> Kernel<N> {
                match self {
                    $(Self::$name(kernel) => Kernel::$name(kernel.map(f)),)*
                }
            }

            /// Its name in messages and traces.
            pub fn name(&self) -> &'static str {
                match self.map(|_, _| Mat::default()) {
                    $(Kernel::$name(kernel) => kernel.name(),)*
                }
            }
        }

        impl Kernel<Mat> {
            /// Checks shapes and types, and names the first that is wrong.
            pub fn validate(&self) -> Result<()> {
                match self {
                    $(Self::$name(kernel) => kernel.validate().map_err(|error| error.within(kernel.name())),)*
                }
            }

            /// The cost of a kernel whose operands are valid.
            pub fn cost(&self) -> Cost {
                let mut one_pass = Cost::default();
                self.map(|mat, _| one_pass.bytes += bytes(&mat));
                match self {
                    $(Self::$name(kernel) => kernel.cost(one_pass),)*
                }
            }

            /// Checks its operands and runs it on the CPU.
            pub fn run_on_cpu(&self, memory: &mut HostMemory) -> Result<()> {
                self.validate()?;
                match self {
                    $(Self::$name(kernel) => kernel.run_on_cpu(memory),)*
                }
                Ok(())
            }

            /// Checks its operands and adds its launches on the GPU.
            pub fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
                self.validate()?;
                match self {
                    $(Self::$name(kernel) => kernel.launch(launches),)*
                }
            }
        }
    };
}

impl<M> Kernel<M> {
    /// Its GEMM, if it has one.
    pub fn gemm(&self) -> Option<&Gemm<M>> {
        match self {
            Self::Gemm(gemm) | Self::QuantizingGemm(QuantizingGemm { gemm, .. }) => Some(gemm),
            _ => None,
        }
    }
}

kernels! {
    Gemm,
    Pointwise,
    Quantize,
    QuantizingGemm,
    Sum,
    SumRanks,
    SquaredError,
    Pack,
    PackChoices,
    Unpack,
    UnpackBackward,
    Normal,
    Norm,
    NormGradient,
    RopeTable,
    Rope,
    NormRope,
    NormRopeGradient,
    Embedding,
    EmbeddingGradient,
    CrossEntropy,
    LogitStatistics,
    CrossEntropyLoss,
    CrossEntropyGradient,
    AttentionTiles,
    Attention,
    AttentionBackward,
    Route,
    RouteBackward,
    Sort,
    Regroup,
    Targets,
    ScaledLoss,
    ExpertCounts,
    UpdateExpertLoad,
    StepControl,
    Sgd,
    AdamW,
}
