//! Attention on `mma.sync`: f32 and bf16, any width up to 128, any alignment, and every GPU from sm_80 up.
//!
//! A block keeps 64 tokens of its *own* in shared memory, 16 for each warp, and streams the tokens that they meet
//! through two stages. The backward pass is two kernels, one that owns queries and one that owns keys. Each works out
//! the scores again, and so no sum crosses blocks.

#[cfg(target_arch = "nvptx64")]
pub(crate) mod passes;
#[cfg(target_arch = "nvptx64")]
mod tile;

/// Threads in a block.
pub const THREADS: u32 = 128;
/// A block's own tokens.
pub const OWN_TOKENS: u32 = 64;

/// Tokens in a stage.
const fn stage_tokens(element_bytes: u32) -> u32 {
    64 / element_bytes
}

/// Bytes between rows in shared memory, padded against bank conflicts.
const fn pitch(element_bytes: u32, width: u32) -> u32 {
    element_bytes * width + 16
}

/// Shared memory: two tensors of the block's own tokens, and two stages of two tensors.
pub const fn shared_bytes(element_bytes: u32, width: u32) -> u32 {
    let bytes = (2 * OWN_TOKENS + 4 * stage_tokens(element_bytes)) * pitch(element_bytes, width);
    assert!(bytes <= 99 << 10, "sm_86 and sm_89 give a block no more");
    bytes
}
