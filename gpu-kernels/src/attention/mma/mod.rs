//! Attention on `mma.sync`: f32 and bf16, any width up to 128, any alignment, and every GPU from sm_80 up.
//!
//! Each block owns a tile of 128 tokens (its *own* tokens), 16 for each of its eight warps. It streams the other side
//! of the attention (keys for a tile of queries, or queries for a tile of keys) through two stages of shared memory. Of
//! its own tokens it holds one tensor in registers, and a second in shared memory. The backward pass is two kernels,
//! one that owns queries and one that owns keys. Each recomputes the scores, so no sum crosses blocks.

#[cfg(target_arch = "nvptx64")]
pub(crate) mod passes;
#[cfg(target_arch = "nvptx64")]
mod tile;

use super::tiles::TILE_TOKENS;

/// Threads in a block.
pub const THREADS: u32 = 2 * TILE_TOKENS;

/// Tokens in a stage.
const fn stage_tokens(element_bytes: u32) -> u32 {
    if element_bytes == 2 { 64 } else { 16 }
}

/// The size of the tile of own tokens, and of two stages of two tensors.
const fn tiles_bytes(element_bytes: u32, width: u32) -> u32 {
    (TILE_TOKENS + 4 * stage_tokens(element_bytes)) * element_bytes * width
}

/// Shared memory: the tiles, and then a log-sum-exp and a delta for each token of both stages.
pub const fn shared_bytes(element_bytes: u32, width: u32) -> u32 {
    let bytes = tiles_bytes(element_bytes, width) + 16 * stage_tokens(element_bytes);
    assert!(bytes <= 99 << 10, "sm_86 and sm_89 give a block no more");
    bytes
}
