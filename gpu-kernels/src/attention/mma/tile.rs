//! Rows of one head in shared memory, and a warp's GEMMs on them.

use super::{THREADS, stage_tokens};
use crate::attention::tiles::TILE_TOKENS;
use crate::element::{Scalar, add};
use crate::gemm::mma::multiply::{Tf32Pair, half};
use crate::matrix::Mat;
use crate::ptx::*;
use core::array::from_fn;
use core::marker::PhantomData;
use core::ops::Range;

/// Rows of `WIDTH` elements, swizzled in chunks of 16 bytes against bank conflicts. The columns past the head's width,
/// and the rows past the document's end, are zeros.
pub struct HeadTile<T, const WIDTH: u32> {
    /// From the start of shared memory.
    offset: u32,
    /// The head's width.
    width: u32,
    element: PhantomData<T>,
}

/// A warp's 16 rows of a head in registers, as the A operand of `mma.sync`: a fragment for every slice of 32 bytes.
pub type HeldRows = [Raw; 16];

/// The four accumulators of the `nth` 8 columns.
#[inline(always)]
fn block_of(values: &mut Accumulators, nth: usize) -> &mut [f32; 4] {
    &mut values.as_chunks_mut().0[nth]
}

/// `d += a b` at f32 accuracy, from three TF32 products. Tensor cores truncate as they accumulate, so the three start
/// from 0 and are added to `d` with proper rounding.
#[inline(always)]
unsafe fn mma_f32(d: &mut [f32; 4], a: Tf32Pair, b: Tf32Pair, side: usize) {
    let mut product = [0.0; 4];
    mma_tf32(&mut product, a.small, half(b.big, side));
    mma_tf32(&mut product, a.big, half(b.small, side));
    mma_tf32(&mut product, a.big, half(b.big, side));
    *d = add(*d, product);
}

impl<T: Scalar, const WIDTH: u32> HeadTile<T, WIDTH> {
    const BYTES: u32 = T::BYTES as u32;
    const PITCH: u32 = Self::BYTES * WIDTH;
    const CHUNKS: u32 = Self::PITCH / 16;
    const SLICES: usize = Self::CHUNKS as usize / 2;
    pub const STAGE_TOKENS: u32 = stage_tokens(Self::BYTES);

    /// The tile of the block's own tokens.
    #[inline(always)]
    pub fn own(width: u32) -> Self {
        Self { offset: 0, width, element: PhantomData }
    }

    /// The two tiles of a step's stage.
    #[inline(always)]
    pub fn stage(step: u32, width: u32) -> [Self; 2] {
        [0, 1].map(|which| {
            Self::own(width).rows_from(TILE_TOKENS + (step % 2 * 2 + which) * Self::STAGE_TOKENS)
        })
    }

    /// The part of the tile from row `first` on. `first` must be a multiple of 8, which keeps the swizzle.
    #[inline(always)]
    pub fn rows_from(&self, first: u32) -> Self {
        Self { offset: self.offset + first * Self::PITCH, width: self.width, element: PhantomData }
    }

    /// This warp's 16 rows of the own tile.
    #[inline(always)]
    fn warp_rows(&self) -> Self {
        self.rows_from(thread() / 32 * 16)
    }

    #[inline(always)]
    fn at(&self, row: u32, chunk: u32) -> u32 {
        shared() + self.offset + row * Self::PITCH + (chunk ^ (row % 8)) * 16
    }

    /// Moves a swizzled address down by `rows`, a multiple of 8, and along by `chunks`. The chunk index of `address`
    /// must have no bit in common with `chunks`. With constant arguments, this is at most one instruction.
    #[inline(always)]
    fn moved(address: u32, rows: u32, chunks: u32) -> u32 {
        (address ^ (chunks % 8 * 16)) + rows * Self::PITCH + chunks / 8 * 128
    }

    /// The address of a chunk of 16 bytes of a head, and how many of those bytes the head has.
    #[inline(always)]
    fn chunk_of(&self, mat: &Mat, head: u32, token: u32, chunk: u32) -> (u64, u32) {
        let address = T::at(mat, token.into(), (head * self.width).into()) + u64::from(16 * chunk);
        (address, (self.width * Self::BYTES).saturating_sub(16 * chunk).min(16))
    }

    /// Starts filling `rows` rows with a head of `tokens`. The whole block calls it.
    #[inline(always)]
    pub unsafe fn load(&self, rows: u32, mat: &Mat, head: u32, tokens: Range<u32>) {
        let at_once = THREADS / Self::CHUNKS;
        // Hoisted out of the main loop, the addresses would take registers that the sums need.
        let thread = pin_in_register(thread());
        let chunk = thread % Self::CHUNKS;
        let mut row = thread / Self::CHUNKS;
        let (mut from, bytes) = self.chunk_of(mat, head, tokens.start + row, chunk);
        // A thread's rows are a multiple of 8 apart, so all are aligned if its first is.
        let down = u64::from(at_once * Self::BYTES) * mat.stride;
        if bytes == 16 && from.is_multiple_of(16) && tokens.start + rows <= tokens.end {
            for turn in 0..rows / at_once {
                cp_async_if(true, Self::moved(self.at(row, chunk), turn * at_once, 0), from);
                from += down;
            }
            return;
        }
        row = opaque(row);
        while row < rows {
            let bytes = if tokens.start + row < tokens.end { bytes } else { 0 };
            if bytes == 16 && from.is_multiple_of(16) {
                cp_async_if(true, self.at(row, chunk), from);
            } else {
                store_shared(self.at(row, chunk), 16, load_elements(from, bytes, Self::BYTES));
            }
            row += at_once;
            from += down;
        }
    }

    /// Stores the warp's accumulators as a head of `tokens`, by way of its rows of the own tile. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn store(&self, values: &Accumulators, mat: &Mat, head: u32, tokens: Range<u32>) {
        let rows = self.warp_rows();
        let byte = lane() % 4 * 2 * Self::BYTES;
        let first = rows.at(lane() / 4, byte / 16) + byte % 16;
        sync_warp();
        for pair in 0..WIDTH / 4 {
            let both = T::narrow([values[2 * pair as usize], values[2 * pair as usize + 1]]);
            store_shared(Self::moved(first, pair % 2 * 8, pair / 2 * Self::BYTES / 2), 2 * T::BYTES, both);
        }
        sync_warp();
        let chunk = lane() % Self::CHUNKS;
        let mut row = lane() / Self::CHUNKS;
        while row < 16 && tokens.start + row < tokens.end {
            let (to, bytes) = self.chunk_of(mat, head, tokens.start + row, chunk);
            let vector = load_shared(rows.at(row, chunk));
            if bytes == 16 && to.is_multiple_of(16) {
                store(to, 16, vector);
            } else {
                for offset in (0..16 / Self::BYTES).map(|element| element * Self::BYTES) {
                    let element = vector[offset as usize / 4] >> (offset % 4 * 8);
                    if offset < bytes {
                        store(to + u64::from(offset), T::BYTES, [element; 4]);
                    }
                }
            }
            row += 32 / Self::CHUNKS;
        }
    }

    /// Loads one 32-byte slice of the warp's rows of the own tile as an A fragment. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn fragment(&self, slice: usize) -> Raw {
        ldmatrix(Self::moved(self.warp_rows().at(lane() % 16, lane() / 16), 0, 2 * slice as u32))
    }

    /// Loads the warp's rows of a head of `tokens` into registers, through the own tile, which is then free again. It
    /// also waits for the copies that were started before it. The whole block calls it.
    #[inline(always)]
    pub unsafe fn hold(&self, mat: &Mat, head: u32, tokens: Range<u32>) -> HeldRows {
        self.load(TILE_TOKENS, mat, head, tokens);
        cp_async_commit();
        cp_async_wait::<0>();
        sync_block();
        let held = from_fn(|slice| if slice < Self::SLICES { self.fragment(slice) } else { [0; 4] });
        sync_block();
        held
    }

    /// The dot product of each of the thread's two rows in two tensors, over the columns that the thread holds.
    #[inline(always)]
    pub fn partial_dots(a: &HeldRows, b: &HeldRows) -> [f32; 2] {
        let per_word = 4 / T::BYTES;
        let mut sums = [0.0; 2];
        for slice in 0..Self::SLICES {
            for i in 0..4 * per_word {
                let row = i / per_word % 2;
                sums[row] = fma(T::get(&a[slice], i), T::get(&b[slice], i), sums[row]);
            }
        }
        sums
    }

    /// Whether the f32 GEMMs skip a column, because its whole group of 32 columns lies past the head's width. These
    /// branches also stop ptxas from issuing so many MMAs at once that it spills.
    #[inline(always)]
    fn skips(&self, column: u32) -> bool {
        T::BYTES == 4 && column / 32 * 32 >= self.width
    }

    /// A warp's 16 rows, of which `a` gives each slice, times the transpose of this tile's first `tokens` rows. The whole
    /// warp calls it.
    #[inline(always)]
    pub unsafe fn dots_with(&self, tokens: u32, a: impl Fn(usize) -> Raw) -> Accumulators {
        let first = self.at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
        let mut d = [0.0; 128];
        for slice in 0..Self::SLICES {
            if self.skips(8 * slice as u32) {
                continue;
            }
            let a = a(slice);
            for nth in 0..tokens / 16 {
                let b = ldmatrix(Self::moved(first, 16 * nth, 2 * slice as u32));
                for side in 0..2 {
                    let d = block_of(&mut d, 2 * nth as usize + side);
                    if T::BYTES == 2 {
                        mma_bf16(d, a, half(b, side));
                    } else {
                        // `a` is split into TF32 pairs again at each use. Keeping the pairs would double its registers.
                        mma_f32(d, Tf32Pair::rounded(a.map(computed_here)), Tf32Pair::rounded(b), side);
                    }
                }
            }
        }
        d
    }

    /// `d += a b`, where `b` is this tile's first `tokens` rows and `a` has a column for each. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn add_weighted_rows(&self, tokens: u32, d: &mut Accumulators, a: &Accumulators) {
        if T::BYTES == 2 {
            let first = self.at(lane() % 16, lane() / 16);
            for k in 0..tokens / 16 {
                let a = T::narrow::<8>(from_fn(|i| a[8 * k as usize + i]));
                for nth in 0..WIDTH / 16 {
                    let b = ldmatrix_trans(Self::moved(first, 16 * k, 2 * nth));
                    (0..2).for_each(|side| mma_bf16(block_of(d, 2 * nth as usize + side), a, half(b, side)));
                }
            }
            return;
        }
        // A thread holds two neighbouring columns of `a`, and TF32 wants two that are 4 apart. The order of a sum's
        // terms is free, so the rows of `b` are taken in the order that `a` has them.
        let firsts = [0, 1].map(|down| self.at(lane() % 4 * 2 + down, lane() / 16) + lane() / 4 % 4 * 4);
        for k in 0..tokens / 8 {
            let a = Tf32Pair::rounded([0, 2, 1, 3].map(|i| a[4 * k as usize + i].to_bits()));
            for nth in 0..WIDTH / 16 {
                if self.skips(16 * nth) {
                    continue;
                }
                let word = |i: usize| Self::moved(firsts[i % 2], 8 * k, 4 * nth + i as u32 / 2 * 2);
                let b = Tf32Pair::rounded(from_fn(|i| load_shared_u32(word(i))));
                (0..2).for_each(|side| mma_f32(block_of(d, 2 * nth as usize + side), a, b, side));
            }
        }
    }
}
