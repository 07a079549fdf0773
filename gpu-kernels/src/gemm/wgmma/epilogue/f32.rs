//! Storing unrounded sums, or adding them to what the output holds.
//!
//! All blocks finish their tiles at about the same time. Written at once, their sums would be a burst that memory takes
//! microseconds to absorb.

use super::{EpilogueStage, WarpRows, area};
use crate::element::{F32, Scalar};
use crate::gemm::wgmma::{BOX, WgmmaArgs};
use crate::pointwise::Function;
use crate::ptx::*;
use core::array::from_fn;

/// A thread's part of a piece: two columns of every 8.
type Piece = [[u32; 2]; 8];

/// For tiles `N` columns wide. An area holds one piece.
pub struct F32Stage<const N: u32> {
    parameter: KernelParam<WgmmaArgs>,
    warp: u32,
    warp_rows: WarpRows,
    /// The next piece: two to a slab.
    piece: u32,
    held: [Piece; 5],
}

impl<const N: u32> F32Stage<N> {
    const PIECES: u32 = 2 * N / BOX;
    /// At 192 columns the ring has the place of the second area.
    const AREAS: u32 = if N == 192 { 1 } else { 2 };
    /// The widest tile has no registers for these pieces, so they are stored before the next tile starts.
    const AT_ONCE: u32 = if N == 256 { 2 } else { 0 };
    const FIRST_HELD: u32 = Self::AT_ONCE + Self::AREAS;

    #[inline(always)]
    pub fn new(parameter: KernelParam<WgmmaArgs>, warp: u32) -> Self {
        Self { parameter, warp, warp_rows: WarpRows::default(), piece: Self::PIECES, held: [[[0; 2]; 8]; 5] }
    }

    /// The address of 8 columns of a staged piece, swizzled so that neither side has bank conflicts.
    #[inline(always)]
    fn at(&self, piece: u32, row: u32, eighth: u32) -> u32 {
        area(self.warp, piece % Self::AREAS) + row * 256 + (eighth ^ (row % 4)) * 32
    }

    #[inline(always)]
    unsafe fn stage(&self, piece: u32, values: &Piece) {
        for (eighth, [first, second]) in (0..8).map(|eighth| (eighth, values[eighth as usize])) {
            store_shared(self.at(piece, lane() / 4, eighth) + lane() % 4 * 8, 8, [first, second, 0, 0]);
        }
        sync_warp();
    }

    /// Moves a piece from its area to the output, two rows at a time.
    #[inline(always)]
    unsafe fn store_staged(&self, parameter: KernelParam<WgmmaArgs>, piece: u32) {
        let chunk = lane() % 16;
        let staged: [Raw; 4] = from_fn(|nth| {
            load_shared(self.at(piece, 2 * nth as u32 + lane() / 16, chunk / 2) + chunk % 2 * 16)
        });
        let (output, first_col) = self.warp_rows.slab(parameter, piece / 2);
        let col = first_col + 4 * chunk;
        let row = piece % 2 * 8 + lane() / 16;
        let first = F32::at(&output.out, (self.warp_rows.row + row).into(), col.into());
        for nth in 0..4 {
            let exists = row + 2 * nth < self.warp_rows.rows && col < output.out.cols as u32;
            let address = first + u64::from(8 * nth) * output.out.stride;
            store_or_add_f32x4(exists, output.function == Function::Add, address, staged[nth as usize]);
        }
        sync_warp();
    }

    /// Stores a staged piece, and gives its area to the next one that is held in registers.
    #[inline(always)]
    unsafe fn store_and_restage(&self, parameter: KernelParam<WgmmaArgs>, piece: u32) {
        self.store_staged(parameter, piece);
        for held in Self::FIRST_HELD..Self::PIECES {
            if piece + Self::AREAS == held {
                self.stage(held, &self.held[(held - Self::FIRST_HELD) as usize]);
            }
        }
    }
}

impl<const N: u32> EpilogueStage for F32Stage<N> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.piece == Self::PIECES
    }

    #[inline(always)]
    unsafe fn fill(&mut self, warp_rows: WarpRows, sums: &Accumulators, wanted: bool) {
        self.warp_rows = WarpRows { rows: broadcast(if wanted { warp_rows.rows } else { 0 }), ..warp_rows };
        for piece in 0..Self::PIECES {
            let first = (piece / 2 * 32 + piece % 2 * 2) as usize;
            let values = from_fn(|eighth| [0, 1].map(|col| sums[first + 4 * eighth + col].to_bits()));
            match piece.checked_sub(Self::FIRST_HELD) {
                None => self.stage(piece, &values),
                Some(held) => self.held[held as usize] = values,
            }
            if piece < Self::AT_ONCE {
                self.store_staged(self.parameter.reload(), piece);
            }
        }
        self.piece = broadcast(if wanted { Self::AT_ONCE } else { Self::PIECES });
    }

    #[inline(always)]
    unsafe fn store_piece(&mut self) {
        self.store_and_restage(self.parameter.reload(), self.piece);
        self.piece = broadcast(self.piece + 1);
    }

    #[inline(always)]
    unsafe fn store_in_one_burst(&mut self) {
        if !self.is_empty() {
            let parameter = self.parameter.reload();
            (Self::AT_ONCE..Self::PIECES).for_each(|piece| self.store_and_restage(parameter, piece));
            self.piece = Self::PIECES;
        }
    }
}
