//! The `mma.sync` main loop: f32, operands of any alignment, and every GPU from sm_80 up.
//!
//! All threads copy operands into a ring of stages and all warps multiply. Depth is counted in *slices* of
//! 32 bytes, which is what one instruction takes in either type.

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device;
#[cfg(target_arch = "nvptx64")]
mod main_loop;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod multiply;
#[cfg(target_arch = "nvptx64")]
mod operand;

use crate::matrix::DType;

/// Stages in the ring.
pub const STAGES: u32 = 3;

/// How a block's warps share a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The operands' type.
    pub dtype: DType,
    /// Warps down, across and along `k`.
    pub warps: [u32; 3],
    /// A warp's rows and columns, in units of 16.
    pub fragments: [u32; 2],
    /// Slices that a warp takes of each stage, an even number.
    pub slices: u32,
    /// Blocks that fit on one Hopper multiprocessor.
    pub resident: u32,
}

/// The tilings, by the index that a kernel is instantiated with.
pub const TILINGS: [Tiling; 5] = [
    Tiling { dtype: DType::Bf16, warps: [2, 2, 1], fragments: [4, 4], slices: 4, resident: 2 },
    Tiling { dtype: DType::F32, warps: [2, 4, 1], fragments: [4, 2], slices: 4, resident: 1 },
    Tiling { dtype: DType::F32, warps: [2, 2, 1], fragments: [2, 2], slices: 4, resident: 2 },
    Tiling { dtype: DType::F32, warps: [1, 1, 4], fragments: [2, 2], slices: 2, resident: 3 },
    Tiling { dtype: DType::F32, warps: [2, 1, 2], fragments: [2, 2], slices: 2, resident: 3 },
];

impl Tiling {
    /// Threads in a block.
    pub const fn threads(&self) -> u32 {
        32 * self.warps[0] * self.warps[1] * self.warps[2]
    }

    /// Rows in a tile.
    pub const fn rows(&self) -> u32 {
        16 * self.warps[0] * self.fragments[0]
    }

    /// Columns in a tile.
    pub const fn cols(&self) -> u32 {
        16 * self.warps[1] * self.fragments[1]
    }

    /// Elements along `k` in a stage.
    pub const fn step(&self) -> u32 {
        32 * self.slices * self.warps[2] / self.dtype.bytes() as u32
    }

    /// The size of a stage.
    pub const fn stage_bytes(&self) -> u32 {
        (self.rows() + self.cols()) * self.step() * self.dtype.bytes() as u32
    }

    /// Bytes between rows of finished sums in shared memory, padded against bank conflicts.
    pub const fn sums_pitch(&self) -> u32 {
        (self.cols() + 8) * 4
    }

    /// Shared memory: the ring, which afterwards holds the sums.
    pub const fn shared_bytes(&self) -> u32 {
        let bytes = STAGES * self.stage_bytes();
        assert!(self.warps[2] * self.rows() * self.sums_pitch() <= bytes);
        assert!(bytes <= 99 << 10, "sm_86 and sm_89 give a block no more");
        bytes
    }
}
