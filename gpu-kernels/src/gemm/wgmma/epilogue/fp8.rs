//! SwiGLU's results, or its gradients, rounded to FP8 on their way out of a tile of 128 x 256.
//!
//! A transposed copy's scale serves all 128 rows, so the eight warps work as one [`Team`], and between tiles. Here a piece
//! is a square block of the result. It never exists in bf16 outside the registers.

use super::bf16::{Slab, apply_packed, narrow_slab, stage, staged_at};
use super::{EpilogueStage, WarpRows, area};
use crate::element::{Bf16, Scalar};
use crate::fp8::device::{BlockPlace, Patch, TEAM_THREADS, Team};
use crate::fp8::{BLOCK, Fp8Copies, PATCH};
use crate::gemm::wgmma::{BOX, LINK_OFFSET, Link, QuantizingArgs, THREADS};
use crate::matrix::Mat;
use crate::pointwise::{EpilogueArgs, Function};
use crate::ptx::*;
use core::array::from_fn;
use core::mem::offset_of;

/// A forward tile has a gate's and an up projection's slabs in turn, and so one piece. A backward tile has two.
pub struct Fp8Stage<L: Link> {
    link: L,
    warp: u32,
    /// The next piece.
    place: BlockPlace,
    pieces_left: u32,
    held: [Slab; 4],
}

impl<L: Link> Fp8Stage<L> {
    const BACKWARD: bool = matches!(L::QUANTIZES, Some(Function::SwiGluBackward));
    const PIECES: u32 = if Self::BACKWARD { 2 } else { 1 };

    #[inline(always)]
    pub fn new(link: L, warp: u32) -> Self {
        let place = BlockPlace { down: 0, across: 0 };
        Self { link, warp, place, pieces_left: 0, held: [[[0; 4]; 4]; 4] }
    }

    #[inline(always)]
    fn first_piece(warp_rows: WarpRows) -> BlockPlace {
        BlockPlace { down: warp_rows.row / BLOCK, across: warp_rows.first_slab / 4 * Self::PIECES }
    }

    /// Nothing is communicated, so the link's words are free.
    #[inline(always)]
    fn team() -> Team {
        // Held through the main loop, what follows from the thread's number would spill.
        let thread = computed_here(thread()) - (THREADS - TEAM_THREADS);
        Team { thread, transposed: area(0, 0), of_warps: shared() + LINK_OFFSET }
    }

    #[inline(always)]
    unsafe fn output(&self, part: u32) -> EpilogueArgs {
        self.link.core().reload().gemm().part(part).output
    }

    #[inline(always)]
    unsafe fn round(&self, place: BlockPlace, patch: &Patch) {
        let copies =
            self.link.core().reload().element::<Fp8Copies>(offset_of!(QuantizingArgs, copies), 0).read();
        Self::team().round_block(&copies, place, patch);
    }

    /// Turns two held slabs, side by side, into the thread's patch of them.
    #[inline(always)]
    unsafe fn patch(&self, slabs: [usize; 2], rows: &PatchRows) -> Patch {
        // Other lanes may still be reading the areas.
        sync_warp();
        for nth_area in 0..2 {
            stage(self.warp, nth_area as u32, &self.held[slabs[nth_area]]);
        }
        let lane = Self::team().thread % 32;
        from_fn(|nth| {
            let vector =
                load_shared(staged_at(self.warp, lane / 8 % 2, lane / 16 * PATCH + nth as u32, lane % 8));
            vector.map(|word| if rows.exists(nth) { word } else { 0 })
        })
    }

    /// Brings a piece's gate and up projection into L2, with half the warp for each.
    #[inline(always)]
    unsafe fn prefetch_inputs(&self, place: BlockPlace) {
        let EpilogueArgs { inputs, .. } = self.output(0);
        let lane = Self::team().thread % 32;
        let input = if lane < 16 { inputs[0] } else { inputs[1] };
        let row = place.down * BLOCK + 16 * self.warp + lane % 16;
        for col in [0, BOX].map(|offset| place.across * BLOCK + offset) {
            let exists = row < input.rows as u32 && col < input.cols as u32;
            prefetch_if(exists, Bf16::at(&input, row.into(), col.into()));
        }
    }

    #[inline(always)]
    unsafe fn store_forward(&self, rows: &PatchRows) {
        let gate = self.patch([0, 2], rows);
        rows.store(&self.output(0).out, &gate);
        let up = self.patch([1, 3], rows);
        let kept_up = self.output(1).second;
        if kept_up.is_present() {
            rows.store(&kept_up, &up);
        }
        self.round(self.place, &from_fn(|nth| apply_packed(Function::SwiGlu, up[nth], gate[nth], [0; 4]).0));
    }

    /// The result is the gate's gradient, and to the right of all of that the up projection's.
    #[inline(always)]
    unsafe fn store_backward(&self, rows: &PatchRows) {
        let EpilogueArgs { out, inputs, .. } = self.output(0);
        let gate = rows.load(&inputs[0]);
        let up = rows.load(&inputs[1]);
        if self.pieces_left > 1 {
            self.prefetch_inputs(BlockPlace { across: self.place.across + 1, ..self.place });
        }
        let dy = self.patch([0, 1], rows);
        let gradients: [_; 8] =
            from_fn(|nth| apply_packed(Function::SwiGluBackward, dy[nth], gate[nth], up[nth]));
        self.round(self.place, &gradients.map(|(of_gate, _)| of_gate));
        let across = self.place.across + out.cols as u32 / BLOCK;
        self.round(BlockPlace { across, ..self.place }, &gradients.map(|(_, of_up)| of_up));
    }
}

impl<L: Link> EpilogueStage for Fp8Stage<L> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.pieces_left == 0
    }

    #[inline(always)]
    unsafe fn expect(&self, warp_rows: WarpRows) {
        if Self::BACKWARD {
            self.prefetch_inputs(Self::first_piece(warp_rows));
        }
    }

    /// A warp with no rows still has a part of the transpose to store, so all sums are wanted.
    #[inline(always)]
    unsafe fn fill(&mut self, warp_rows: WarpRows, sums: &Accumulators, _wanted: bool) {
        self.place = Self::first_piece(warp_rows);
        // Hiding the count, and the held slabs' moves, keeps the loop over the pieces rolled for the instruction cache.
        self.pieces_left = if Self::BACKWARD { broadcast(Self::PIECES) } else { Self::PIECES };
        self.held = from_fn(|slab| narrow_slab(sums, slab));
    }

    #[inline(always)]
    unsafe fn store_piece(&mut self) {
        let Mat { rows, cols, .. } = self.output(0).out;
        if self.place.down * BLOCK < rows as u32 && self.place.across * BLOCK < cols as u32 {
            let [row, col] = Self::team().corner(self.place);
            let count = if col < cols as u32 { (rows as u32).saturating_sub(row) } else { 0 };
            let rows = PatchRows { row, col, count };
            if Self::BACKWARD { self.store_backward(&rows) } else { self.store_forward(&rows) }
        }
        // The next tile's scales take the place of what other lanes may still be reading.
        sync_warp();
        self.place.across += 1;
        self.pieces_left -= 1;
        if Self::BACKWARD {
            self.held = [2, 3, 2, 3].map(|slab| self.held[slab].map(|block| block.map(computed_here)));
        }
    }
}

/// Where a thread's patch lies in every bf16 matrix of the epilogue.
struct PatchRows {
    row: u32,
    col: u32,
    /// How many rows exist from its first on.
    count: u32,
}

impl PatchRows {
    #[inline(always)]
    fn exists(&self, nth: usize) -> bool {
        (nth as u32) < self.count
    }

    #[inline(always)]
    fn address(&self, mat: &Mat, nth: usize) -> u64 {
        Bf16::at(mat, self.row.into(), self.col.into()) + 2 * nth as u64 * mat.stride
    }

    /// What does not exist is zeros.
    #[inline(always)]
    unsafe fn load(&self, mat: &Mat) -> Patch {
        from_fn(|nth| load_if(self.exists(nth), self.address(mat, nth)))
    }

    #[inline(always)]
    unsafe fn store(&self, mat: &Mat, patch: &Patch) {
        (0..8).for_each(|nth| store_if(self.exists(nth), self.address(mat, nth), patch[nth]));
    }
}
