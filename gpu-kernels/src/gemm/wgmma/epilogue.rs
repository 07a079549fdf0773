//! The epilogue of the Hopper loop.
//!
//! A warp rounds its finished rows to bf16 and stages them: two slabs in shared memory and the rest in registers.
//! That frees the accumulators at once. Between the next tile's steps it reads back a piece of 4 x 64, now with
//! 16 contiguous bytes in each thread, and finishes it. No other warp is involved. A slab is the warp's 16 rows of
//! 64 columns. An f32 output is neither rounded nor staged.

use super::ring::TileInfo;
use super::{BOX, EPILOGUE_BYTES, EPILOGUE_OFFSET, WgmmaArgs};
use crate::element::{Bf16, F32, Scalar};
use crate::matrix::DType;
use crate::pointwise::{EpilogueArgs, Function};
use crate::ptx::*;

const SLAB_BYTES: u32 = EPILOGUE_BYTES / 2;

/// A warp's 16 rows of a tile.
#[derive(Clone, Copy, Default)]
pub struct WarpRows {
    row: u32,
    /// How many of them exist.
    pub rows: u32,
    first_slab: u32,
}

impl WarpRows {
    #[inline(always)]
    pub fn of(info: &TileInfo, warp: u32) -> Self {
        Self {
            row: info.out_row + 16 * warp,
            rows: info.rows.saturating_sub(16 * warp),
            first_slab: info.first_slab,
        }
    }

    /// A slab's output and first column.
    #[inline(always)]
    unsafe fn slab(&self, parameter: KernelParam<WgmmaArgs>, slab: u32) -> (EpilogueArgs, u64) {
        let (part, col) = parameter.read().slabs.locate(self.first_slab + slab);
        (parameter.gemm().part(part).output, col.into())
    }

    /// Brings what a slab's epilogue will read into L2, with half the warp for each input. It is for one slab ahead:
    /// fetching a whole tile's as it starts is slower, and so is fetching f32 sums that are to be added to.
    #[inline(always)]
    pub unsafe fn prefetch_inputs(&self, parameter: KernelParam<WgmmaArgs>, slab: u32) {
        let EpilogueArgs { function, out, .. } = parameter.read().gemm.parts[0].output;
        if function.inputs() == 0 || out.dtype != DType::Bf16 {
            return;
        }
        let (output, col) = self.slab(parameter, slab);
        let input = if lane() < 16 { output.inputs[0] } else { output.inputs[1] };
        if lane() % 16 < self.rows && col < input.cols {
            prefetch(Bf16::at(&input, (self.row + lane() % 16).into(), col));
        }
    }

    /// Stores or accumulates unrounded sums, straight from the accumulators.
    #[inline(always)]
    pub unsafe fn write_f32<const N: u32>(&self, parameter: KernelParam<WgmmaArgs>, sums: &Accumulators) {
        for slab in 0..N / BOX {
            let (output, col) = self.slab(parameter, slab);
            let room = output.out.cols.saturating_sub(col).min(BOX.into()) as u32;
            for half in 0..2 {
                let row = 8 * half + lane() / 4;
                let start = F32::at(&output.out, (self.row + row).into(), col + u64::from(lane() % 4 * 2));
                let room = if row < self.rows { room } else { 0 };
                for eighth in 0..8 {
                    let at = (32 * slab + 4 * eighth + 2 * half) as usize;
                    let address = start + u64::from(32 * eighth);
                    store_or_add_pair(
                        8 * eighth < room,
                        output.function == Function::Add,
                        address,
                        [sums[at], sums[at + 1]],
                    );
                }
            }
        }
    }
}

/// A warp's finished rows, `N` columns wide, on their way to global memory.
pub struct EpilogueStage<const N: u32> {
    parameter: KernelParam<WgmmaArgs>,
    buffer: u32,
    warp_rows: WarpRows,
    /// The next piece: four to a slab.
    piece: u32,
    /// The third and fourth slabs.
    held: [Raw; 8],
}

impl<const N: u32> EpilogueStage<N> {
    const PIECES: u32 = 4 * N / BOX;

    #[inline(always)]
    pub fn new(parameter: KernelParam<WgmmaArgs>, warp: u32) -> Self {
        let buffer = shared() + EPILOGUE_OFFSET + warp * EPILOGUE_BYTES;
        Self { parameter, buffer, warp_rows: WarpRows::default(), piece: Self::PIECES, held: [[0; 4]; 8] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.piece == Self::PIECES
    }

    /// The address of 16 bytes of a staged slab, swizzled so that neither side has bank conflicts.
    #[inline(always)]
    fn at(&self, slab: u32, row: u32, chunk: u32) -> u32 {
        self.buffer + slab % 2 * SLAB_BYTES + row * 128 + (chunk ^ (row % 8)) * 16
    }

    /// Stages the `index`th block of 16 x 16.
    #[inline(always)]
    unsafe fn stage(&self, index: u32, block: Raw) {
        stmatrix(self.at(index / 4, lane() % 16, index % 4 * 2 + lane() / 16), block);
    }

    /// Takes a warp's finished sums, to store them if they are `wanted`. The stage must be empty.
    #[inline(always)]
    pub unsafe fn fill(&mut self, warp_rows: WarpRows, sums: &Accumulators, wanted: bool) {
        sync_warp();
        for index in 0..N as usize / 16 {
            let block = Bf16::narrow::<8>(core::array::from_fn(|i| sums[8 * index + i]));
            if index < 8 {
                self.stage(index as u32, block);
            } else {
                self.held[index - 8] = block;
            }
        }
        sync_warp();
        self.warp_rows = warp_rows;
        self.piece = if wanted { 0 } else { Self::PIECES };
    }

    /// Finishes and stores the next piece. A plain store is so little work that one call does two pieces.
    #[inline(always)]
    pub unsafe fn store_piece(&mut self) {
        let slab = self.piece / 4;
        let chunk = lane() % 8;
        let (output, first_col) = self.warp_rows.slab(self.parameter, slab);
        let row = self.piece % 4 * 4 + lane() / 8;
        let col = first_col + u64::from(8 * chunk);
        let exists = |row: u32| row < self.warp_rows.rows && col < output.out.cols;

        if output.function == Function::Store && !output.bias.is_present() && !output.second.is_present() {
            let rows = [row, row + 4].map(|row| (row, load_shared(self.at(slab, row, chunk))));
            for (row, values) in rows {
                store_if(exists(row), Bf16::at(&output.out, (self.warp_rows.row + row).into(), col), values);
            }
            self.piece += 2;
        } else {
            if self.piece.is_multiple_of(4) && slab + 1 < N / BOX {
                self.warp_rows.prefetch_inputs(self.parameter, slab + 1);
            }
            if exists(row) {
                let values = load_shared(self.at(slab, row, chunk));
                let row = u64::from(self.warp_rows.row + row);
                let bias = output.fetch_bias::<Bf16, 8>(col);
                let inputs = output.fetch_inputs::<Bf16, 8>(row, col);
                output.finish::<Bf16, 8>((row, col), Bf16::widen(values), bias, inputs);
            }
            self.piece += 1;
        }
        sync_warp();
        // If ptxas cannot see that this is uniform, it moves the whole main loop out of the uniform registers.
        self.piece = broadcast(self.piece);
        if N > 2 * BOX && self.piece == 8 {
            for index in 0..8 {
                self.stage(index, self.held[index as usize]);
            }
            sync_warp();
        }
    }
}
