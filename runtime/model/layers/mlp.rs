//! Feed-forward networks whose hidden width is sharded over the tensor-parallel group.
//!
//! Each rank computes a partial sum of the result, so they belong inside [`super::collectives::tensor_parallel`].

use super::activation::Gelu;
use super::linear::{Linear, SwiGlu};
use super::sequential::Sequential;
use crate::model::params::{Init, Split, Weight, WeightShape, WeightTable};
use crate::model::split_range;
use crate::program::Axis;
use std::ops::Range;

/// The fastest GEMM kernels, and the fused ones, need widths that are multiples of this.
pub const ALIGNMENT: u64 = 8;

/// The names of a network's three matrices. A network with no gate uses two of them.
pub struct ProjectionNames {
    pub gate: String,
    pub up: String,
    pub down: String,
}

/// The widths of a feed-forward network.
#[derive(Clone, Copy)]
pub struct MlpShape {
    pub d_model: u64,
    pub hidden: u64,
}

impl MlpShape {
    /// Whether `tp` ranks can each have an aligned shard of the hidden width.
    pub fn has_aligned_shards(self, tp: usize) -> bool {
        self.hidden.is_multiple_of(ALIGNMENT) && self.hidden / ALIGNMENT >= tp as u64
    }

    /// The hidden units that this rank holds.
    fn hidden_shard(self, table: &WeightTable) -> Range<u64> {
        let tp = table.group(Axis::Tp);
        let unit = if self.has_aligned_shards(tp.size) { ALIGNMENT } else { 1 };
        let units = split_range(0..self.hidden / unit, tp.size, tp.me);
        units.start * unit..units.end * unit
    }

    /// The next weight to declare: a `[hidden, d_model]` projection, split by its rows.
    pub fn column_parallel(self, table: &WeightTable, name: String) -> Weight {
        let shape = WeightShape::Matrix { rows: self.hidden, cols: self.d_model };
        Weight::new(name, shape, table.normal_init()).sharded(Split::Rows(self.hidden_shard(table)))
    }

    /// The next weight to declare: a `[d_model, hidden]` projection, split by its columns.
    pub fn row_parallel(self, table: &WeightTable, name: String) -> Weight {
        let shape = WeightShape::Matrix { rows: self.d_model, cols: self.hidden };
        Weight::new(name, shape, table.normal_init()).sharded(Split::Columns(self.hidden_shard(table)))
    }

    /// The bias of a [`Self::column_parallel`] projection.
    fn bias(self, table: &WeightTable, name: String) -> Weight {
        Weight::new(name, WeightShape::Vector(self.hidden), Init::Zeros)
            .sharded(Split::Columns(self.hidden_shard(table)))
    }
}

/// `down(gelu(up(x) + bias))`. A bias after `down` is left to the caller, who adds it once the shards are summed.
pub fn gelu_mlp(
    table: &mut WeightTable,
    shape: MlpShape,
    names: ProjectionNames,
    bias_name: String,
) -> Sequential {
    let up = table.declare(shape.column_parallel(table, names.up));
    let down = table.declare(shape.row_parallel(table, names.down));
    let bias = table.declare(shape.bias(table, bias_name));
    Sequential::default().then(Linear::new(up).with_bias(bias)).then(Gelu::default()).then(Linear::new(down))
}

/// `down(silu(gate(x)) * up(x))`. `bias_names` gives `gate` and `up` biases, which do not decay. A bias after `down` is
/// left to the caller.
pub fn swiglu_mlp(
    table: &mut WeightTable,
    shape: MlpShape,
    names: ProjectionNames,
    bias_names: Option<[String; 2]>,
) -> Sequential {
    let gate_up = table.new_stack();
    table.declare_in(gate_up, shape.column_parallel(table, names.gate));
    table.declare_in(gate_up, shape.column_parallel(table, names.up));
    let down = table.declare(shape.row_parallel(table, names.down));
    let biases = bias_names.map(|names| {
        let both = table.new_stack();
        for name in names {
            table.declare_in(both, Weight { decays: false, ..shape.bias(table, name) });
        }
        both
    });
    Sequential::default()
        .then(SwiGlu::new(Linear::new(gate_up).with_optional_bias(biases)))
        .then(Linear::new(down))
}
