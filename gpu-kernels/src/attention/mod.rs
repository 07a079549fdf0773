//! Causal grouped-query attention over packed documents, with no score matrix in memory.
//!
//! It follows FlashAttention (Dao et al., 2022), and on Hopper FlashAttention-3 (Shah et al., 2024). Q, K, V and the
//! output are `[tokens, heads * width]`, with any stride. Every [tile](tiles) starts at a multiple of 128 tokens
//! *within its document*, and nothing outside that document is read. So a document's results have the same bits
//! wherever it lies and whatever lies beside it.
//!
//! There is a main loop for each instruction family: [`wgmma`] for aligned bf16 at widths 64 and 128 on Hopper, and
//! [`mma`] for everything else. Neither adds floats in an order that can vary.

pub mod mma;
#[cfg(target_arch = "nvptx64")]
mod softmax;
pub mod tiles;
pub mod wgmma;

use crate::deadline::Deadline;
use crate::matrix::Mat;

/// The widest head.
pub const MAX_WIDTH: u32 = 128;

/// The argument of the forward kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionArgs {
    /// `[tokens, heads * width]`.
    pub q: Mat,
    /// `[tokens, kv_heads * width]`. Query head `h` uses KV head `h / (heads / kv_heads)`.
    pub k: Mat,
    /// Shaped like `k`.
    pub v: Mat,
    /// Shaped like `q`. The forward pass writes it, and the backward pass reads it.
    pub out: Mat,
    /// The address of `[heads, tokens]` in f32: the log-sum-exp (LSE) of each query's scores, in base 2.
    pub log_sums: u64,
    /// The address of the list that [`tiles`] describes.
    pub tiles: u64,
    /// The address of the atomic counter from which blocks claim tiles. It is 0 between kernels.
    pub counter: u64,
    /// Bounds each wait.
    pub deadline: Deadline,
    /// Query heads.
    pub heads: u32,
    /// Key and value heads. It divides `heads`.
    pub kv_heads: u32,
    /// Query heads for each KV head: `heads / kv_heads`.
    pub group: u32,
    /// Elements in a head.
    pub width: u32,
    /// How many KV heads go through the list of tiles together, so that the blocks that run at once find each other's
    /// operands in L2. See [`crate::sections`].
    pub section: u32,
    /// The softmax scale, by which the scores are multiplied. It is above 0.
    pub scale: f32,
}

impl AttentionArgs {
    /// The address of element `[head, token]` of an f32 array that is `[heads, tokens]`.
    #[inline(always)]
    pub fn per_token(&self, array: u64, head: u32, token: u32) -> u64 {
        array + 4 * (u64::from(head) * self.q.rows + u64::from(token))
    }
}

/// The argument of the backward kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionBackwardArgs {
    /// What the forward pass read and wrote.
    pub forward: AttentionArgs,
    /// The output's gradient.
    pub d_out: Mat,
    /// The gradient of `q`.
    pub dq: Mat,
    /// The gradient of `k`.
    pub dk: Mat,
    /// The gradient of `v`.
    pub dv: Mat,
    /// RoPE's table of cosines and sines, or absent. If it is present, the `wgmma` kernels also apply RoPE's backward
    /// pass to `dq` and `dk`.
    pub angles: Mat,
    /// The address of scratch memory, `[heads, tokens]` in f32: the dot product of the output and its gradient.
    pub deltas: u64,
    /// Scratch memory that only the `wgmma` kernels use.
    pub fixed_point: wgmma::FixedPointScratch,
}
