//! Shards that lie end to end, so that one collective sums their gradients and one kernel updates them.

use super::{Parameter, Weight};
use crate::program::{Builder, DType, View};

/// What a rank keeps of each weight, beside its f32 master copy and gradient.
#[derive(Clone, Copy)]
pub struct StateFormat {
    /// The type of the values that the layers multiply by.
    pub dtype: DType,
    /// Whether it keeps AdamW's moments.
    pub has_moments: bool,
}

/// Shards of one module that are replicated, summed and decayed alike. Each view is one row that spans all of them.
pub struct Bucket {
    /// At least one.
    pub parameters: Vec<Parameter>,
    /// Its module's place among the rank's modules.
    pub module: usize,
    /// Its module's layer, for tags.
    pub layer: Option<usize>,
    pub master: View,
    /// The bf16 copy of the master weights, unless the model runs in f32.
    pub rounded: Option<View>,
    pub gradient: View,
    pub moments: Option<[View; 2]>,
}

impl Bucket {
    pub(super) fn new<'a>(
        builder: &mut Builder,
        format: StateFormat,
        module: usize,
        layer: Option<usize>,
        weights: impl Iterator<Item = &'a Weight>,
    ) -> Self {
        let shards: Vec<_> = weights.filter_map(|weight| Some((weight, weight.shard()?))).collect();
        let length = shards.iter().map(|(_, region)| region.rows * region.cols).sum();
        let mut row = |dtype| {
            let view = builder.temporary(dtype, 1, length);
            builder.keep(view)
        };
        let master = row(DType::F32);
        let gradient = row(DType::F32);
        let rounded = (format.dtype != DType::F32).then(|| row(format.dtype));
        let moments = format.has_moments.then(|| [row(DType::F32), row(DType::F32)]);

        let mut parameters = Vec::new();
        let mut start = 0;
        for (weight, region) in shards {
            let elements = region.rows * region.cols;
            let slice = |row: View| row.cols(start, elements).shaped(region.rows, region.cols);
            parameters.push(Parameter {
                weight: weight.clone(),
                region,
                master: slice(master),
                value: slice(rounded.unwrap_or(master)),
                gradient: slice(gradient),
                moments: moments.map(|both| both.map(slice)),
                owner: weight.replicated_over.iter().all(|&axis| builder.group(axis).me == 0),
            });
            start += elements;
        }
        Self { parameters, module, layer, master, rounded, gradient, moments }
    }

    /// Its first weight, which stands for all of them in `replicated_over`, `summed_over` and `decays`.
    pub fn first_weight(&self) -> &Weight {
        &self.parameters[0].weight
    }
}
