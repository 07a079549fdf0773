//! Rows of one head in shared memory, and a warp's GEMMs on them.

use super::{OWN_TOKENS, THREADS, pitch, stage_tokens};
use crate::element::{Scalar, add};
use crate::gemm::mma::multiply::{Tf32Pair, half};
use crate::matrix::Mat;
use crate::ptx::*;
use core::array::from_fn;
use core::marker::PhantomData;
use core::ops::Range;

/// Rows of `WIDTH` elements. The columns past the head's width, and the rows past the document's end, are zeros.
pub struct PaddedTile<T, const WIDTH: u32> {
    address: u32,
    /// The head's width.
    width: u32,
    element: PhantomData<T>,
}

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

impl<T: Scalar, const WIDTH: u32> PaddedTile<T, WIDTH> {
    const BYTES: u32 = T::BYTES as u32;
    const PITCH: u32 = pitch(Self::BYTES, WIDTH);
    const CHUNKS: u32 = WIDTH * Self::BYTES / 16;
    pub const STAGE_TOKENS: u32 = stage_tokens(Self::BYTES);

    #[inline(always)]
    fn at_row(row: u32, width: u32) -> Self {
        Self { address: shared() + row * Self::PITCH, width, element: PhantomData }
    }

    /// The two tiles of the block's own tokens.
    #[inline(always)]
    pub fn own(width: u32) -> [Self; 2] {
        [0, OWN_TOKENS].map(|row| Self::at_row(row, width))
    }

    /// The two tiles of a step's stage.
    #[inline(always)]
    pub fn stage(step: u32, width: u32) -> [Self; 2] {
        [0, 1].map(|which| Self::at_row(2 * OWN_TOKENS + (step % 2 * 2 + which) * Self::STAGE_TOKENS, width))
    }

    /// The start of this warp's 16 rows of an own tile.
    #[inline(always)]
    fn warp_rows(&self) -> u32 {
        self.address + thread() / 32 * 16 * Self::PITCH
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
        let chunk = thread() % Self::CHUNKS;
        let mut row = thread() / Self::CHUNKS;
        while row < rows {
            let (from, bytes) = self.chunk_of(mat, head, tokens.start + row, chunk);
            let bytes = if tokens.start + row < tokens.end { bytes } else { 0 };
            let to = self.address + row * Self::PITCH + 16 * chunk;
            if bytes == 16 && from.is_multiple_of(16) {
                cp_async_if(true, to, from);
            } else {
                store_shared(to, 16, load_elements(from, bytes, Self::BYTES));
            }
            row += THREADS / Self::CHUNKS;
        }
    }

    /// Stores the warp's accumulators as a head of `tokens`, by way of its rows of this own tile. The whole warp
    /// calls it.
    #[inline(always)]
    pub unsafe fn store(&self, values: &Accumulators, mat: &Mat, head: u32, tokens: Range<u32>) {
        sync_warp();
        for pair in 0..WIDTH / 4 {
            let row = lane() / 4 + pair % 2 * 8;
            let col = pair / 2 * 8 + lane() % 4 * 2;
            let both = T::narrow([values[2 * pair as usize], values[2 * pair as usize + 1]]);
            store_shared(self.warp_rows() + row * Self::PITCH + col * Self::BYTES, 2 * T::BYTES, both);
        }
        sync_warp();
        let chunk = lane() % Self::CHUNKS;
        let mut row = lane() / Self::CHUNKS;
        while row < 16 && tokens.start + row < tokens.end {
            let (to, bytes) = self.chunk_of(mat, head, tokens.start + row, chunk);
            let vector = load_shared(self.warp_rows() + row * Self::PITCH + 16 * chunk);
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

    /// The dot product of each of the thread's two rows in two own tiles, over the columns that the thread visits.
    #[inline(always)]
    pub unsafe fn partial_dots(&self, other: &Self) -> [f32; 2] {
        [0, 8].map(|down| {
            let mut sum = 0.0;
            let mut offset = (lane() / 4 + down) * Self::PITCH + lane() % 4 * 16;
            for _ in opaque(0)..Self::CHUNKS / 4 {
                let [a, b] = [self, other].map(|tile| load_shared(tile.warp_rows() + offset));
                sum = (0..16 / T::BYTES).fold(sum, |sum, i| fma(T::get(&a, i), T::get(&b, i), sum));
                offset += 64;
            }
            sum
        })
    }

    /// The warp's 16 rows of this own tile times the transpose of a stage's tile. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn times_transposed(&self, stage: &Self) -> Accumulators {
        let a_rows = self.warp_rows() + lane() % 16 * Self::PITCH + lane() / 16 * 16;
        let b_rows = stage.address + (lane() % 8 + lane() / 16 * 8) * Self::PITCH + lane() / 8 % 2 * 16;
        let mut d = [0.0; 128];
        let mut offset = 0;
        while offset < self.width * Self::BYTES {
            let a = ldmatrix(a_rows + offset);
            for nth in 0..Self::STAGE_TOKENS / 16 {
                let b = ldmatrix(b_rows + nth * 16 * Self::PITCH + offset);
                for side in 0..2 {
                    let d = block_of(&mut d, 2 * nth as usize + side);
                    if T::BYTES == 2 {
                        mma_bf16(d, a, half(b, side));
                    } else {
                        mma_f32(d, Tf32Pair::rounded(a), Tf32Pair::rounded(b), side);
                    }
                }
            }
            offset += 32;
        }
        d
    }

    /// `d += a b`, where `b` is this tile of a stage and `a` has a column for each of its tokens. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn add_weighted_rows(&self, d: &mut Accumulators, a: &Accumulators) {
        if T::BYTES == 2 {
            let rows = self.address + lane() % 16 * Self::PITCH + lane() / 16 * 16;
            for k in 0..Self::STAGE_TOKENS / 16 {
                let a = T::narrow::<8>(from_fn(|i| a[8 * k as usize + i]));
                for nth in 0..WIDTH / 16 {
                    let b = ldmatrix_trans(rows + k * 16 * Self::PITCH + 32 * nth);
                    (0..2).for_each(|side| mma_bf16(block_of(d, 2 * nth as usize + side), a, half(b, side)));
                }
            }
            return;
        }
        // A thread holds two neighbouring columns of `a`, and TF32 wants two that are 4 apart. The order of a sum's
        // terms is free, so the rows of `b` are taken in the order that `a` has them.
        let rows = self.address + lane() % 4 * 2 * Self::PITCH + lane() / 4 * 4;
        for k in 0..Self::STAGE_TOKENS / 8 {
            let a = Tf32Pair::rounded([0, 2, 1, 3].map(|i| a[4 * k as usize + i].to_bits()));
            for nth in 0..WIDTH / 16 {
                let word =
                    |i: usize| rows + (8 * k + i as u32 % 2) * Self::PITCH + 64 * nth + i as u32 / 2 * 32;
                let b = Tf32Pair::rounded(from_fn(|i| load_shared_u32(word(i))));
                (0..2).for_each(|side| mma_f32(block_of(d, 2 * nth as usize + side), a, b, side));
            }
        }
    }
}
