//! One tile's pass along `k`. Copies run two steps ahead of the arithmetic.

use super::multiply::{StageSource, Sums, first_fragments, multiply};
use super::operand::{OPERAND_A, OPERAND_B, StagedOperand};
use super::{STAGES, TILINGS};
use crate::element::{F32, Scalar};
use crate::ptx::*;

/// A warp's view of the ring.
struct CopyPipeline<const T: usize, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool> {
    a: StagedOperand<T, OPERAND_A, A_TRANSPOSED>,
    b: StagedOperand<T, OPERAND_B, B_TRANSPOSED>,
    /// The current stage, the next, and the one that is being filled.
    stages: [u32; STAGES as usize],
    /// Whether this step's copies run between its MMA instructions.
    whole: bool,
    /// Each operand's [`StagedOperand::origin`].
    origins: [u32; 2],
}

impl<const T: usize, const A: bool, const B: bool> StageSource for CopyPipeline<T, A, B> {
    #[inline(always)]
    unsafe fn a(&self, i: usize, slice: usize) -> Raw {
        StagedOperand::<T, OPERAND_A, A>::fragment(self.stages[0] + self.origins[0], i as u32, slice as u32)
    }

    #[inline(always)]
    unsafe fn b(&self, j: usize, slice: usize) -> Raw {
        StagedOperand::<T, OPERAND_B, B>::fragment(self.stages[0] + self.origins[1], j as u32, slice as u32)
    }

    #[inline(always)]
    unsafe fn copy(&self, operand: usize) {
        if operand == 0 {
            self.a.copy_whole(self.stages[2], self.whole)
        } else {
            self.b.copy_whole(self.stages[2], self.whole)
        }
    }

    #[inline(always)]
    unsafe fn next_stage(&mut self) {
        self.rotate();
        cp_async_wait::<1>();
        sync_block();
    }
}

impl<const T: usize, const A: bool, const B: bool> CopyPipeline<T, A, B> {
    #[inline(always)]
    unsafe fn rotate(&mut self) {
        cp_async_commit();
        self.a.advance();
        self.b.advance();
        self.stages = [self.stages[1], self.stages[2], self.stages[0]];
    }

    /// Starts the copies of a step that is ragged or unaligned.
    #[inline(always)]
    unsafe fn copy_carefully(&self) {
        self.a.copy(self.stages[2]);
        self.b.copy(self.stages[2]);
    }
}

/// Leaves the sums of a tile in shared memory, one copy for each warp along `k`.
#[inline(always)]
pub unsafe fn main_loop<const T: usize, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    a: StagedOperand<T, OPERAND_A, A_TRANSPOSED>,
    b: StagedOperand<T, OPERAND_B, B_TRANSPOSED>,
    depth: u32,
) {
    let tiling = const { TILINGS[T] };
    let [down, across, _] = tiling.warps;
    let warp = warp();
    let row = warp % down * 16 * tiling.fragments[0];
    let col = warp / down % across * 16 * tiling.fragments[1];
    let layer = if tiling.warps[2] > 1 { warp / (down * across) } else { 0 };
    let steps = depth.div_ceil(tiling.step());
    let whole_steps = a.whole_steps().min(b.whole_steps());
    let stages = [0, 1, 2].map(|stage| shared() + stage * tiling.stage_bytes());
    let origins = [
        StagedOperand::<T, OPERAND_A, A_TRANSPOSED>::origin(row, layer * tiling.slices),
        StagedOperand::<T, OPERAND_B, B_TRANSPOSED>::origin(col, layer * tiling.slices),
    ];
    let mut pipeline = CopyPipeline { a, b, stages, whole: false, origins };

    griddep_wait();
    for step in opaque(0)..STAGES - 1 {
        pipeline.whole = step < whole_steps;
        if pipeline.whole {
            pipeline.copy(0);
            pipeline.copy(1);
        } else if step < steps {
            pipeline.copy_carefully();
        }
        pipeline.rotate();
    }
    cp_async_wait::<1>();
    sync_block();

    let mut sums: Sums = [[[0.0; 4]; 8]; 4];
    let mut fragments = first_fragments::<T>(&pipeline);
    for ahead in STAGES - 1..steps + STAGES - 1 {
        pipeline.whole = ahead < whole_steps;
        if !pipeline.whole && ahead < steps {
            pipeline.copy_carefully();
        }
        multiply::<T>(&mut sums, &mut fragments, &mut pipeline);
    }

    sync_block();
    stage_sums::<T, A_TRANSPOSED, B_TRANSPOSED>(&sums, layer * tiling.rows() + row, col);
    sync_block();
}

/// Stores a warp's sums in shared memory, from this row and column on.
#[inline(always)]
unsafe fn stage_sums<const T: usize, const A: bool, const B: bool>(sums: &Sums, row: u32, col: u32) {
    let tiling = const { TILINGS[T] };
    let (rows_apart, halves_apart) =
        if StagedOperand::<T, OPERAND_A, A>::INTERLEAVED { (2, 1) } else { (1, 8) };
    let corner = shared() + (row + lane() / 4 * rows_apart) * tiling.sums_pitch() + col * 4;
    for i in 0..tiling.fragments[0] {
        for j in 0..tiling.fragments[1] {
            for half in 0..2 {
                let address = corner + (16 * i + half * halves_apart) * tiling.sums_pitch() + 64 * j;
                let [left, right] = [0, 1].map(|side| {
                    let sums = sums[i as usize][2 * j as usize + side];
                    [sums[2 * half as usize], sums[2 * half as usize + 1]]
                });
                if StagedOperand::<T, OPERAND_B, B>::INTERLEAVED {
                    store_shared(
                        address + lane() % 4 * 16,
                        16,
                        F32::narrow([left[0], right[0], left[1], right[1]]),
                    );
                } else {
                    store_shared(address + lane() % 4 * 8, 8, F32::narrow(left));
                    store_shared(address + lane() % 4 * 8 + 32, 8, F32::narrow(right));
                }
            }
        }
    }
}
