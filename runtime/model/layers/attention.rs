//! Causal self-attention with RoPE, whose heads are sharded over the tensor-parallel group.
//!
//! Each rank computes a partial sum of the result, so it belongs inside [`super::collectives::tensor_parallel`].

use super::linear::Linear;
use super::sequential::Sequential;
use crate::model::module::{Context, Layer, Microbatch, Module, Positions};
use crate::model::params::{Copies, Init, ParamId, Split, Weight, WeightShape, WeightTable};
use crate::model::split_range;
use crate::program::kernels::{
    Attention, AttentionBackward, AttentionTiles, NormRope, NormRopeGradient, Packing, Rope, RopeFrequencies,
    RopeTable, Rotation, Sum,
};
use crate::program::{Accumulator, Axis, Builder, DType, Over, View};
use std::ops::Range;

/// The sizes and settings of one layer's attention.
#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub d_model: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_width: u64,
    pub qkv_bias: bool,
    /// Whether each head of q and k has an RMS norm before RoPE.
    pub qk_norm: bool,
    /// Added to the mean square in that norm.
    pub epsilon: f32,
    pub frequencies: RopeFrequencies,
    pub seq_len: u64,
}

/// The heads that one member of the tensor-parallel group computes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadShard {
    pub query_heads: Range<u64>,
    pub kv_heads: Range<u64>,
    /// The members that hold these KV heads, this one included.
    pub holders: Range<usize>,
}

impl HeadShard {
    /// Members take whole KV groups. With more members than groups, the members of a group each copy its KV head and
    /// split its query heads. The first member always has the most. There must be no more members than query heads.
    pub fn new(heads: u64, kv_heads: u64, members: usize, me: usize) -> Self {
        let group_size = heads / kv_heads;
        if members as u64 <= kv_heads {
            let kv_heads = split_range(0..kv_heads, members, me);
            let query_heads = kv_heads.start * group_size..kv_heads.end * group_size;
            return Self { query_heads, kv_heads, holders: me..me + 1 };
        }
        // The pieces are taken from the end, so that the first groups get the fewest members.
        let holders_of = |group: u64| {
            let from_end = split_range(0..members as u64, kv_heads as usize, (kv_heads - 1 - group) as usize);
            members - from_end.end as usize..members - from_end.start as usize
        };
        let group = (0..kv_heads).take_while(|&group| holders_of(group).end <= me).count() as u64;
        let holders = holders_of(group);
        let of_group = group * group_size..(group + 1) * group_size;
        let query_heads = split_range(of_group, holders.len(), me - holders.start);
        Self { query_heads, kv_heads: group..group + 1, holders }
    }
}

/// `o(attention(rope(q(x)), rope(k(x)), v(x)))`, with weights whose names start with `prefix`. A bias after `o` is left
/// to the caller, who adds it once the shards are summed.
pub fn self_attention(table: &mut WeightTable, config: AttentionConfig, prefix: &str) -> Sequential {
    let AttentionConfig { d_model, heads, kv_heads, head_width, .. } = config;
    let tp = table.group(Axis::Tp);
    let shard = HeadShard::new(heads, kv_heads, tp.size, tp.me);
    let features = |heads: &Range<u64>| heads.start * head_width..heads.end * head_width;
    let kv_copies = (shard.holders.len() > 1)
        .then(|| Copies { axis: Axis::Tp, members: shard.holders.clone().collect() });
    let projections = [
        ("q_proj", heads, features(&shard.query_heads), None),
        ("k_proj", kv_heads, features(&shard.kv_heads), kv_copies.clone()),
        ("v_proj", kv_heads, features(&shard.kv_heads), kv_copies),
    ];
    let matrices = table.new_stack();
    let biases = config.qkv_bias.then(|| table.new_stack());
    for (name, heads, own, copies) in projections {
        let rows = heads * head_width;
        let shape = WeightShape::Matrix { rows, cols: d_model };
        let matrix = Weight::new(format!("{prefix}{name}.weight"), shape, table.normal_init());
        table.declare_in(
            matrices,
            Weight { copies: copies.clone(), ..matrix.sharded(Split::Rows(own.clone())) },
        );
        if let Some(biases) = biases {
            let bias = Weight::new(format!("{prefix}{name}.bias"), WeightShape::Vector(rows), Init::Zeros);
            table.declare_in(biases, Weight { copies, decays: false, ..bias.sharded(Split::Columns(own)) });
        }
    }
    let shape = WeightShape::Matrix { rows: d_model, cols: heads * head_width };
    let output = Weight::new(format!("{prefix}o_proj.weight"), shape, table.normal_init());
    let output = table.declare(output.sharded(Split::Columns(features(&shard.query_heads))));
    let mut gain = |name| {
        table.declare(Weight {
            // Each tensor-parallel rank's heads give their own term of the gradient.
            summed_over: &[Axis::Tp, Axis::Dp],
            decays: false,
            ..Weight::new(format!("{prefix}{name}.weight"), WeightShape::Vector(head_width), Init::Ones)
        })
    };
    let count = |heads: Range<u64>| heads.end - heads.start;
    let core = RotaryAttention {
        config,
        query_heads: count(shard.query_heads),
        kv_heads: count(shard.kv_heads),
        gains: config.qk_norm.then(|| ["q_norm", "k_norm"].map(&mut gain)),
    };
    Sequential::default()
        .then(Linear::new(matrices).with_optional_bias(biases))
        .then(core)
        .then(Linear::new(output))
}

/// From `[tokens, q | k | v]` to `[tokens, query heads * head width]`, for this rank's heads.
#[derive(Clone, Copy)]
struct RotaryAttention {
    config: AttentionConfig,
    query_heads: u64,
    kv_heads: u64,
    /// The gains of the norms on q and on k, if the model has those norms.
    gains: Option<[ParamId; 2]>,
}

impl RotaryAttention {
    /// The columns of q and k together, which RoPE turns.
    fn rotated(&self, qkv: View) -> View {
        qkv.cols(0, (self.query_heads + self.kv_heads) * self.config.head_width)
    }

    /// Returns `[q, k, v]`, with q and k taken from the columns of `qk`, and v from those of `qkv`.
    fn split(&self, qk: View, qkv: View) -> [View; 3] {
        let q_width = self.query_heads * self.config.head_width;
        let kv_width = self.kv_heads * self.config.head_width;
        [qk.cols(0, q_width), qk.cols(q_width, kv_width), qkv.cols(q_width + kv_width, kv_width)]
    }

    /// Emits the angles and the tiles that all layers share, unless an earlier layer has.
    fn prepare(&self, builder: &mut Builder, Positions { fed, angles, tiles }: Positions) {
        if builder.is_first_write(tiles) {
            builder.kernel(RopeTable { positions: fed, out: angles, frequencies: self.config.frequencies });
            builder.kernel(AttentionTiles { documents: fed, tiles, packing: Packing::Positions });
        }
    }
}

impl Module for RotaryAttention {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(RotaryAttentionLayer {
            module: *self,
            positions: microbatch.positions,
            qkv: View::default(),
            attention: None,
            gain_terms: View::default(),
        })
    }
}

struct RotaryAttentionLayer {
    module: RotaryAttention,
    positions: Positions,
    /// The input. Unless there is a norm, q and k are rotated in place.
    qkv: View,
    attention: Option<Attention<View>>,
    /// `[tokens, 2 * head width]`: each token's terms of the two gains' gradients.
    gain_terms: View,
}

impl Layer for RotaryAttentionLayer {
    fn prefetch(&mut self, ctx: &mut Context) {
        self.module.prepare(&mut ctx.builder, self.positions);
    }

    fn forward(&mut self, ctx: &mut Context, qkv: View) -> View {
        let RotaryAttention { config, query_heads, gains, .. } = self.module;
        let Positions { angles: table, tiles, .. } = self.positions;
        let builder = &mut ctx.builder;
        self.module.prepare(builder, self.positions);
        self.qkv = qkv;
        let input = self.module.rotated(qkv);
        let mut rotated = input;
        if let Some(gains) = gains {
            let [query_gain, key_gain] = gains.map(|gain| ctx.params.value(gain));
            rotated = builder.like(input);
            builder.kernel(NormRope {
                input,
                table,
                query_gain,
                key_gain,
                out: rotated,
                query_heads: query_heads as u32,
                epsilon: config.epsilon,
            });
        } else {
            builder.kernel(Rope { input, table, out: rotated, rotation: Rotation::Forward });
        }
        let [q, k, v] = self.module.split(rotated, qkv);
        let attention = Attention {
            q,
            k,
            v,
            tiles,
            out: builder.like(q),
            log_sums: builder.temporary(DType::F32, query_heads, q.mat.rows),
            width: config.head_width,
            scale: (config.head_width as f64).sqrt().recip() as f32,
            sequence_length: config.seq_len,
        };
        builder.kernel(attention);
        self.attention = Some(attention);
        attention.out
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        let RotaryAttention { config, query_heads, gains, .. } = self.module;
        let attention = self.attention.expect("the forward pass comes first");
        let table = self.positions.angles;
        let builder = &mut ctx.builder;
        let d_qkv = builder.like(self.qkv);
        let length = AttentionBackward::scratch_length(&attention.q.mat, config.head_width);
        let scratch = builder.temporary(DType::F32, 1, length);
        let backward = attention.backward(dy, self.module.split(d_qkv, d_qkv), scratch);
        builder.kernel(AttentionBackward { angles: gains.is_none().then_some(table), ..backward });
        if let Some(gains) = gains {
            let gradient = self.module.rotated(d_qkv);
            let [query_gain, key_gain] = gains.map(|gain| ctx.params.value(gain));
            self.gain_terms = builder.temporary(DType::F32, dy.mat.rows, 2 * config.head_width);
            builder.kernel(NormRopeGradient {
                input: self.module.rotated(self.qkv),
                table,
                query_gain,
                key_gain,
                gradient,
                out: gradient,
                gain_terms: self.gain_terms,
                query_heads: query_heads as u32,
                epsilon: config.epsilon,
            });
        }
        d_qkv
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        let width = self.module.config.head_width;
        for (gain, first) in self.module.gains.into_iter().flatten().zip([0, width]) {
            let Accumulator { out, accumulate } = ctx.gradient(gain);
            let input = self.gain_terms.cols(first, width);
            ctx.builder.kernel(Sum { input, over: Over::EachColumn, out, accumulate });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_query_head_goes_to_one_member_that_has_its_kv_head() {
        for (kv_heads, group_size) in (1..7).flat_map(|kv_heads| (1..7).map(move |size| (kv_heads, size))) {
            let heads = kv_heads * group_size;
            for members in 1..=heads as usize {
                let shards: Vec<_> =
                    (0..members).map(|me| HeadShard::new(heads, kv_heads, members, me)).collect();
                let dealt = shards.iter().flat_map(|shard| shard.query_heads.clone());
                assert!(dealt.eq(0..heads), "{shards:?}");
                for shard in &shards {
                    let count = shard.query_heads.clone().count();
                    assert!((1..=shards[0].query_heads.clone().count()).contains(&count), "{shards:?}");
                    assert!(
                        shard.query_heads.clone().all(|head| shard.kv_heads.contains(&(head / group_size)))
                    );
                    let holders = (0..members).filter(|&other| shards[other].kv_heads == shard.kv_heads);
                    assert!(holders.eq(shard.holders.clone()), "{shards:?}");
                }
            }
        }
    }
}
