//! A language model's shapes, read off the program that it lowers to under tensor and sequence parallelism.

use super::case::check_split;
use super::{ExpertShape, FusedStep, LinearShape};
use crate::Result;
use crate::error::error;
use crate::model::{DataSource, Decoder, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe};
use crate::program::{DType, Fused, Kernel, Op, Work};

/// One of the two blocks of a decoder's layer, in the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecoderBlock {
    Attention,
    Mlp,
}

/// One microbatch of a decoder under `--tp N --sp`.
#[derive(Clone, Copy, Debug)]
pub struct ShardedDecoder {
    pub decoder: Decoder,
    pub tp: usize,
    /// The tokens over all ranks: a multiple of `seq_len`.
    pub tokens: u64,
    pub seq_len: u64,
}

impl ShardedDecoder {
    /// The shape of a step's GEMM in a block's forward pass on the first rank, which has the largest shards.
    pub fn shape(&self, block: DecoderBlock, step: FusedStep) -> Result<LinearShape> {
        check_split(self.tokens, self.tp)?;
        let recipe = self.recipe();
        recipe.validate()?;
        let layer = self.first_layer_with(block)?;
        let program = recipe.lower(0).program;

        let of_layer = Vec::from_iter(program.main().ops.iter().filter(|op| op.tag.layer == Some(layer)));
        let ops = of_layer.chunk_by(|a, b| a.role == b.role).nth(block as usize).unwrap_or_default();
        let mut gemms = ops.iter().filter_map(|op| gemm_shape(op));
        // A block gathers the input of its first GEMM, and scatters the output of its last.
        let shape = if step.gathers() { gemms.next() } else { gemms.next_back() };
        shape.ok_or_else(|| error!(Failed, "the block has no GEMM in layer {layer}"))
    }

    /// The shape of a step's grouped GEMM, if the ranks divide the experts instead.
    pub fn expert_shape(&self, step: FusedStep, skewed: bool) -> Result<LinearShape> {
        let Decoder { d_model, experts, .. } = self.decoder;
        let layer = experts
            .ok_or_else(|| error!(Input, "the model has no experts: time its MLP with `ag` or `rs`"))?;
        let experts = Some(ExpertShape { experts: layer.count as u64, top_k: layer.top_k as u64, skewed });
        Ok(LinearShape { experts, ..LinearShape::of_block(step, self.tokens, [d_model, layer.hidden], 2) })
    }

    fn recipe(&self) -> Recipe {
        Recipe {
            model: Model::Decoder(self.decoder),
            purpose: Purpose::Evaluate,
            parallelism: Parallelism { tp: self.tp, sp: true, ..Parallelism::ALONE },
            optimizer: Optimizer::new(OptimizerKind::Sgd, 0.0),
            batch: self.tokens,
            seq_len: self.seq_len,
            dtype: DType::Bf16,
            fp8: false,
            seed: 0,
            source: DataSource::Host,
            inspect: false,
        }
    }

    fn first_layer_with(&self, block: DecoderBlock) -> Result<usize> {
        match block {
            DecoderBlock::Attention => Ok(0),
            DecoderBlock::Mlp => {
                let dense = (0..self.decoder.layers).find(|&layer| self.decoder.experts_of(layer).is_none());
                dense.ok_or_else(|| {
                    error!(
                        Input,
                        "every layer has experts in place of an MLP: time them with `dispatch` or `combine`"
                    )
                })
            }
        }
    }
}

/// The shape of an op's forward GEMM, if it has one.
fn gemm_shape(op: &Op) -> Option<LinearShape> {
    let (Work::Kernel(Kernel::Gemm(gemm)) | Work::Fused(Fused { gemm, .. })) = &op.work else { return None };
    Some(LinearShape {
        tokens: gemm.a.mat.rows,
        in_features: gemm.a.mat.cols,
        out_features: gemm.parts[0].1.out.mat.cols,
        weights: gemm.parts.len(),
        experts: None,
    })
}
