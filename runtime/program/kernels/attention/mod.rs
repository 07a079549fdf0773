//! Causal grouped-query attention over packed documents, and its backward. See [`gpu_kernels::attention`].

mod cpu;
mod launch;

use super::checks::{expect, expect_column, expect_float, expect_like, expect_list};
use super::{Cost, HostMemory, KernelOp, LaunchList, Rope, Rotation};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use gpu_kernels::attention::MAX_WIDTH;
use gpu_kernels::attention::tiles::{AttentionTilesArgs, Packing};
use gpu_kernels::{operands, table};

/// The limit on tokens times heads. Work items are numbered in 32 bits, and TMA's coordinates are signed.
const MAX_WORK: u64 = 1 << 30;

operands! {
    /// Lists the tiles of a microbatch's documents, for all its [`Attention`] kernels.
    AttentionTiles
    reads {
        /// A dense column of `u32`, in the form that `packing` names.
        documents,
    }
    writes {
        /// Dense `u32` of [`AttentionTiles::shape`].
        tiles,
    }
    with {
        packing: Packing,
    }
}

impl AttentionTiles {
    /// The rows and columns of the list for this many tokens.
    pub const fn shape(tokens: u64) -> [u64; 2] {
        [tokens + 1, 4]
    }

    fn args(&self) -> AttentionTilesArgs {
        AttentionTilesArgs { documents: self.documents, tiles: self.tiles, packing: self.packing }
    }
}

fn expect_tiles(tiles: &Mat, tokens: u64) -> Result<()> {
    let [rows, cols] = AttentionTiles::shape(tokens);
    expect("list of tiles", tiles, DType::U32, rows, cols)?;
    require!(
        tiles.is_dense() && tiles.splits_into(4),
        "the list of tiles must be dense and aligned to 16 bytes"
    );
    Ok(())
}

impl KernelOp for AttentionTiles {
    fn name(&self) -> &'static str {
        "attention tiles"
    }

    fn validate(&self) -> Result<()> {
        let tokens = self.tiles.rows.saturating_sub(1);
        require!(
            tokens.max(self.documents.rows) <= MAX_WORK,
            "there are more than {MAX_WORK} tokens or documents"
        );
        expect_tiles(&self.tiles, tokens)?;
        match self.packing {
            Packing::Positions => expect_column("list of positions", &self.documents, DType::U32, tokens),
            Packing::Bounds => {
                expect_column("list of bounds", &self.documents, DType::U32, self.documents.rows.max(1))
            }
            Packing::Even => {
                let count = self.documents.rows;
                require!(tokens.is_multiple_of(count), "{tokens} tokens are not {count} equal documents");
                expect("list of equal documents", &self.documents, DType::U32, count, 0)
            }
        }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        cpu::list_tiles(&self.args(), memory);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push(table::attention_tiles, 1, self.args())
    }
}

operands! {
    /// `out = softmax(scale * q k^T) v` for each head, where a token sees itself and the earlier tokens of its document.
    /// Tokens that are in no document get zeros.
    Attention
    reads {
        /// `[tokens, heads * width]`.
        q,
        /// `[tokens, kv_heads * width]`. Query head `h` uses KV head `h / (heads / kv_heads)`.
        k,
        /// Shaped like `k`.
        v,
        /// What [`AttentionTiles`] wrote.
        tiles,
    }
    writes {
        /// Shaped like `q`.
        out,
        /// `[heads, tokens]`, dense f32: the base-2 logarithm of each softmax's denominator, for the backward pass.
        log_sums,
    }
    with {
        /// Elements in a head, at most 128.
        width: u64,
        /// Usually `1 / sqrt(width)`.
        scale: f32,
        /// The length of a sequence. Only the cost estimate uses it, and assumes that each sequence is one document.
        sequence_length: u64,
    }
}

impl Attention {
    fn heads(&self) -> u64 {
        self.q.cols / self.width
    }

    fn kv_heads(&self) -> u64 {
        self.k.cols / self.width
    }

    /// The FLOPs of the forward pass's two GEMMs, under the causal mask.
    fn flops(&self) -> f64 {
        2.0 * self.q.rows as f64 * self.q.cols as f64 * self.sequence_length as f64
    }
}

impl KernelOp for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn validate(&self) -> Result<()> {
        let Self { q, k, width, scale, .. } = *self;
        require!(
            (1..=MAX_WIDTH.into()).contains(&width),
            "the head width is {width}, and must be from 1 to {MAX_WIDTH}"
        );
        require!(scale > 0.0 && scale.is_finite(), "the scale is {scale}, and must be a number above 0");
        expect_float("matrix of queries", &q)?;
        for (name, cols) in [("queries", q.cols), ("keys", k.cols)] {
            require!(
                cols > 0 && cols.is_multiple_of(width),
                "the {name} have {cols} columns, which are not whole heads of {width}"
            );
        }
        let heads = self.heads();
        let kv_heads = self.kv_heads();
        require!(
            heads.is_multiple_of(kv_heads),
            "{heads} query heads do not divide among {kv_heads} KV heads"
        );
        require!(
            q.rows.saturating_mul(heads).max(q.cols) <= MAX_WORK,
            "{} tokens of {heads} heads are too many",
            q.rows
        );
        expect("matrix of keys", &k, q.dtype, q.rows, k.cols)?;
        expect_like("matrix of values", &self.v, &k)?;
        expect_like("output", &self.out, &q)?;
        expect_list("matrix of log-sums", &self.log_sums, DType::F32, heads * q.rows)?;
        expect_tiles(&self.tiles, q.rows)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        Cost { flops: self.flops(), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        cpu::forward(self, memory);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launch::forward(self, launches)
    }
}

operands! {
    /// The gradients of [`Attention`]'s `q`, `k` and `v`. Operands with the same names as there are the same matrices.
    AttentionBackward
    reads {
        q,
        k,
        v,
        tiles,
        out,
        log_sums,
        /// The gradient of `out`.
        d_out,
    }
    may_read {
        /// What `RopeTable` wrote, if `q` and `k` are RoPE's outputs. `dq` and `dk` are then the gradients of RoPE's
        /// inputs, bitwise equal to what a separate [`Rope`] kernel after this one would give.
        angles,
    }
    writes {
        dq,
        dk,
        dv,
        /// A dense row of f32, aligned to 16 bytes and [`AttentionBackward::scratch_length`] long. Its content before
        /// and after does not matter.
        scratch,
    }
    with {
        width: u64,
        scale: f32,
        sequence_length: u64,
    }
}

impl<M: Copy> Attention<M> {
    /// The kernel that gives `[dq, dk, dv]` from the gradient of this one's output.
    pub fn backward(&self, d_out: M, [dq, dk, dv]: [M; 3], scratch: M) -> AttentionBackward<M> {
        let Self { q, k, v, tiles, out, log_sums, width, scale, sequence_length } = *self;
        AttentionBackward {
            q,
            k,
            v,
            tiles,
            out,
            log_sums,
            d_out,
            angles: None,
            dq,
            dk,
            dv,
            scratch,
            width,
            scale,
            sequence_length,
        }
    }
}

impl AttentionBackward {
    /// The elements of scratch memory for these queries, on any GPU: a delta for each head of each token and, where
    /// the Hopper kernels may run, their [`gpu_kernels::attention::wgmma::FixedPointScratch`].
    pub fn scratch_length(q: &Mat, width: u64) -> u64 {
        let deltas = q.rows * (q.cols / width.max(1));
        if launch::has_wgmma_kernels(q.dtype, width) { deltas * (width + 4) } else { deltas }
    }

    /// RoPE's backward pass on `dq` and `dk` as separate kernels. There are none without `angles`.
    fn rotations(&self) -> impl Iterator<Item = Rope> {
        let of = move |table| {
            [self.dq, self.dk].map(|out| Rope { input: out, table, out, rotation: Rotation::Backward })
        };
        self.angles.into_iter().flat_map(of)
    }

    fn forward(&self) -> Attention {
        let Self { q, k, v, tiles, out, log_sums, width, scale, sequence_length, .. } = *self;
        Attention { q, k, v, tiles, out, log_sums, width, scale, sequence_length }
    }
}

impl KernelOp for AttentionBackward {
    fn name(&self) -> &'static str {
        "attention backward"
    }

    fn validate(&self) -> Result<()> {
        self.forward().validate()?;
        expect_like("output's gradient", &self.d_out, &self.q)?;
        expect_like("queries' gradient", &self.dq, &self.q)?;
        expect_like("keys' gradient", &self.dk, &self.k)?;
        expect_like("values' gradient", &self.dv, &self.k)?;
        if let Some(angles) = &self.angles {
            expect("table of angles", angles, DType::F32, self.q.rows, self.width)?;
        }
        self.rotations().try_for_each(|rope| rope.validate())?;
        require!(self.scratch.address.is_multiple_of(16), "the scratch memory must be aligned to 16 bytes");
        expect_list("scratch memory", &self.scratch, DType::F32, Self::scratch_length(&self.q, self.width))
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        Cost { flops: 2.5 * self.forward().flops(), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        cpu::backward(self, memory);
        self.rotations().for_each(|rope| rope.run_on_cpu(memory));
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launch::backward(self, launches)
    }
}
