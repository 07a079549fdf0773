//! An FP8 GEMM that also rounds SwiGLU's result, or its gradients, to FP8. Those are a block's widest activations.

use super::quantize::map_copy;
use super::{Cost, Epilogue, Gemm, HostMemory, KernelOp, LaunchList, Quantize, Quantized, bytes};
use crate::Result;
use crate::error::{error, require};
use crate::program::{Access, Function, Mat};
use gpu_kernels::fp8::BLOCK;

/// A GEMM fused with the [`Quantize`] of its [`Gemm::roundable_result`], bitwise equal to running the two separately.
/// The bf16 result is only scratch memory: the CPU twin writes it, and the GPU never does.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizingGemm<M = Mat> {
    pub gemm: Gemm<M>,
    /// The FP8 copy of the result, with scales for each row.
    pub out: Option<Quantized<M>>,
    pub transposed: Option<Quantized<M>>,
}

impl<M: Copy> QuantizingGemm<M> {
    pub(super) fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> QuantizingGemm<N> {
        QuantizingGemm {
            gemm: self.gemm.map(&mut f),
            out: map_copy(self.out, &mut f),
            transposed: map_copy(self.transposed, &mut f),
        }
    }
}

impl Gemm<Mat> {
    /// The bf16 matrix that an FP8 GEMM with no bias can quantize in its epilogue: SwiGLU's result, or its two
    /// gradients side by side. No scaling block may span columns of both gradients.
    pub fn roundable_result(&self) -> Option<Mat> {
        let is_plain = self.is_fp8() && self.parts.iter().all(|(_, epilogue)| epilogue.bias.is_none());
        match &self.parts[..] {
            [(_, gate), (_, up)] if is_plain && up.function == Function::SwiGlu => {
                (*gate == Epilogue::store(gate.out) && up.inputs[0] == Some(gate.out)).then_some(up.out)
            }
            [(_, Epilogue { function: Function::SwiGluBackward, out, second, .. })] if is_plain => {
                let both = Mat { cols: 2 * out.cols, ..*out };
                let fits = out.cols.is_multiple_of(BLOCK.into()) && both.cols <= both.stride;
                (fits && *second == Some(both.slice_cols(out.cols, out.cols))).then_some(both)
            }
            _ => None,
        }
    }
}

impl QuantizingGemm {
    /// The rounding that the epilogue does, as a kernel of its own.
    fn quantize(&self) -> Quantize {
        let input = self.gemm.roundable_result().unwrap_or_default();
        Quantize { input, input_scales: None, out: self.out, transposed: self.transposed }
    }
}

impl KernelOp for QuantizingGemm {
    fn name(&self) -> &'static str {
        "linear and quantize"
    }

    fn validate(&self) -> Result<()> {
        self.gemm.validate()?;
        let result = self.gemm.roundable_result();
        let result = result.ok_or_else(|| error!(Input, "the GEMM's epilogue cannot round its result"))?;
        require!(
            self.out.is_none_or(|out| out.scales.rows == result.rows),
            "the output needs scales for each row"
        );
        self.quantize().validate()
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        self.gemm.cost(Cost { bytes: one_pass.bytes - bytes(&self.quantize().input), ..one_pass })
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        self.gemm.run_on_cpu(memory);
        self.quantize().run_on_cpu(memory);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_quantizing_gemm(&self.gemm, self.quantize().copies())
    }
}
