//! FP8 matrices, and the kernel that makes them.
//!
//! An element stands for its E4M3 value times a scale. A scale serves [`BLOCK`] columns, of one row or of [`BLOCK`] rows
//! (DeepSeek-AI, "DeepSeek-V3 Technical Report"). The scales that this kernel chooses are powers of two, so multiplying
//! by them is exact.

use crate::matrix::Mat;

/// The side of a block of elements that share a scale. It is also one step of the GEMM along `k`.
pub const BLOCK: u32 = 128;

/// Each thread of the kernel has a square of elements with this side.
pub const PATCH: u32 = 8;

/// The kernel's shared memory: a transposed block, and each warp's largest magnitude.
pub const SHARED_BYTES: u32 = BLOCK * BLOCK + 32;

/// A number's bits without its sign. These order as the magnitudes do, with NaN above infinity.
#[inline(always)]
pub fn magnitude(value: f32) -> u32 {
    value.to_bits() & 0x7fff_ffff
}

/// The scale of some elements, and its reciprocal.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// What an E4M3 value is multiplied by.
    pub scale: f32,
    /// What an element is multiplied by before it is rounded to E4M3.
    pub reciprocal: f32,
}

impl Scale {
    /// The least normal power of two that brings the `largest` [`magnitude`] within E4M3's 448. Rounding to E4M3 would
    /// turn an infinity into 448, so elements that are not all finite get NaN.
    #[inline(always)]
    pub fn covering(largest: u32) -> Self {
        const FRACTION_BITS: u32 = 23;
        // 448 is 1.75 x 2^8, so a fraction above 0.75 carries into the exponent.
        let exponent = ((largest + (1 << (FRACTION_BITS - 2)) - 1) >> FRACTION_BITS).max(9) - 8;
        let power = |exponent: u32| {
            let is_finite = largest < f32::INFINITY.to_bits();
            if is_finite { f32::from_bits(exponent << FRACTION_BITS) } else { f32::NAN }
        };
        Self { scale: power(exponent), reciprocal: power(254 - exponent) }
    }
}

/// An FP8 matrix.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quantized<M = Mat> {
    /// The E4M3 values.
    pub values: M,
    /// The f32 scales. They have a row for each row of the values, for each [`BLOCK`] of rows, or for all. They have a
    /// column for each [`BLOCK`] of columns, or for all.
    pub scales: M,
}

impl Quantized {
    /// The base-2 logarithm of the rows that share a scale, unless all of them do.
    #[inline(always)]
    pub const fn shared_rows_log2(&self) -> u32 {
        if self.scales.rows == self.values.rows { 0 } else { BLOCK.ilog2() }
    }

    /// The row of the scales that serves a row of the values. Past the last row, it is the last.
    #[inline(always)]
    pub fn scale_row(&self, row: u64) -> u64 {
        (row >> self.shared_rows_log2()).min(self.scales.rows - 1)
    }
}

/// The FP8 copies of a matrix.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fp8Copies {
    /// If present, it gets the matrix.
    pub out: Quantized,
    /// If present, it gets the transpose, with a scale for each square block. Its columns are the matrix's rows, and then
    /// zeros up to a multiple of [`PATCH`].
    pub transposed: Quantized,
}

/// The argument of the `quantize` kernels. A block of threads takes [`BLOCK`] x [`BLOCK`] elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QuantizeArgs {
    /// Either bf16 with no scales, or FP8 with a scale for each row's blocks.
    pub input: Quantized,
    /// The FP8 matrices to write.
    pub copies: Fp8Copies,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::ptx::*;
    use core::array::from_fn;

    /// Threads along each side of a block. Those that share rows are half a warp.
    const SIDE: u32 = BLOCK / PATCH;

    /// The threads of a [`Team`], and the named barrier at which they meet.
    pub const TEAM_THREADS: u32 = SIDE * SIDE;
    pub const TEAM_BARRIER: u32 = 1;

    /// A thread's elements: a vector of bf16 for each row.
    pub type Patch = [Raw; PATCH as usize];

    /// A place in the grid of square blocks.
    #[derive(Clone, Copy)]
    pub struct BlockPlace {
        pub down: u32,
        pub across: u32,
    }

    /// The eight warps that round a square block together. Each has 16 of its rows.
    #[derive(Clone, Copy)]
    pub struct Team {
        /// This thread's number in the team.
        pub thread: u32,
        /// Shared memory for a transposed block. A warp reads only its own eighth, and no warp writes before all have
        /// entered [`Self::round_block`].
        pub transposed: u32,
        /// The address of a word of shared memory for each warp, which holds the warp's largest magnitude.
        pub of_warps: u32,
    }

    #[inline(always)]
    fn address(values: &Mat, row: u64, col: u64) -> u64 {
        values.address + row * values.stride + col
    }

    /// Divides a vector of bf16 by its scale. The scale is a power of two, so this is exact.
    #[inline(always)]
    fn divide(vector: Raw, scale: Scale) -> Raw {
        let reciprocals = pack_bf16(scale.reciprocal, scale.reciprocal);
        vector.map(|word| mul_bf16x2(word, reciprocals))
    }

    /// Eight elements as E4M3, in the first two words.
    #[inline(always)]
    fn round([a, b, c, d, e, f, g, h]: [f32; 8]) -> Raw {
        [pack_e4m3(a, b, c, d), pack_e4m3(e, f, g, h), 0, 0]
    }

    /// Loads this thread's patch of a block as bf16, with zeros outside the input.
    #[inline(always)]
    unsafe fn load_patch<const FROM_FP8: bool>(team: Team, input: &Quantized, place: BlockPlace) -> Patch {
        let Quantized { values, scales } = input;
        let [first_row, col] = team.corner(place).map(u64::from);
        let rows: [u64; 8] = from_fn(|nth| first_row + nth as u64);
        let exists = |row| row < values.rows && col < values.cols;
        if !FROM_FP8 {
            return rows.map(|row| load_if(exists(row), Bf16::at(values, row, col)));
        }
        // Addresses are clamped to the input, so that no branch holds up the loads.
        let fetched = rows.map(|row| {
            let row = row.min(values.rows - 1);
            let bytes = load(address(values, row, col.min(values.cols - 8)), 8);
            (bytes, load_f32(F32::at(scales, row, place.across.into())))
        });
        // These values were rounded from bf16, so bf16 holds them exactly.
        from_fn(|nth| {
            let (bytes, scale) = fetched[nth];
            let elements = from_fn(|col| widen_e4m3(bytes[col / 4] >> (col % 4 * 8)) * scale);
            Bf16::narrow::<8>(elements).map(|word| if exists(rows[nth]) { word } else { 0 })
        })
    }

    /// The largest [`magnitude`] in the block's part of each of the patch's rows. The whole warp calls it.
    #[inline(always)]
    unsafe fn largest_in_rows(patch: &Patch) -> [u32; 8] {
        let larger = larger_magnitudes_bf16x2;
        let of_rows = patch.map(|[a, b, c, d]| larger(larger(a, b), larger(c, d)));
        // Two rows share a word, which halves the shuffles.
        let of_pairs: [u32; 4] = from_fn(|pair| {
            let [upper, lower] = [of_rows[2 * pair], of_rows[2 * pair + 1]];
            let own = larger(low_halves(upper, lower), high_halves(upper, lower));
            [8, 4, 2, 1]
                .into_iter()
                .fold(own, |own, mask| larger(own, shuffle_xor(f32::from_bits(own), mask).to_bits()))
        });
        Bf16::widen::<8>(of_pairs).map(magnitude)
    }

    impl Team {
        /// The first row and column of this thread's patch.
        #[inline(always)]
        pub fn corner(self, place: BlockPlace) -> [u32; 2] {
            [
                place.down * BLOCK + self.thread / SIDE * PATCH,
                place.across * BLOCK + self.thread % SIDE * PATCH,
            ]
        }

        #[inline(always)]
        unsafe fn sync(self) {
            sync_named_if::<TEAM_BARRIER, TEAM_THREADS>(true);
        }

        /// The largest of the threads' values.
        #[inline(always)]
        unsafe fn largest(self, own: u32) -> u32 {
            let of_warp = warp_max(own);
            if lane() == 0 {
                store_shared(self.of_warps + self.thread / 32 * 4, 4, [of_warp; 4]);
            }
            self.sync();
            warp_max(load_shared_u32(self.of_warps + lane() % 8 * 4))
        }

        /// Stores this thread's patch of a matrix of E4M3, where it exists.
        #[inline(always)]
        unsafe fn store_patch(self, values: &Mat, place: BlockPlace, rounded: [Raw; 8]) {
            let [first_row, col] = self.corner(place);
            let first = address(values, first_row.into(), col.into());
            for nth in 0..PATCH {
                let exists = first_row + nth < values.rows as u32 && col < values.cols as u32;
                let [low, high, ..] = rounded[nth as usize];
                store_pair_if(exists, first + u64::from(nth) * values.stride, [low, high]);
            }
        }

        #[inline(always)]
        unsafe fn store_rows(self, out: &Quantized, place: BlockPlace, patch: &Patch, largest: [u32; 8]) {
            let scales = largest.map(Scale::covering);
            let rounded = from_fn(|nth| round(Bf16::widen(divide(patch[nth], scales[nth]))));
            self.store_patch(&out.values, place, rounded);

            // Of the threads that share eight rows, each of the first eight stores one row's scale.
            let own = self.thread % SIDE;
            let scale = (0..PATCH)
                .fold(0.0, |other, nth| if nth == own { scales[nth as usize].scale } else { other });
            let row = self.corner(place)[0] + own;
            let scale_row = row >> out.shared_rows_log2();
            if own < PATCH && row < out.values.rows as u32 && row == scale_row << out.shared_rows_log2() {
                store_f32(F32::at(&out.scales, scale_row.into(), place.across.into()), scale);
            }
        }

        /// Stores the block's transpose. The threads exchange patches through shared memory, so that half a warp stores
        /// a whole row.
        #[inline(always)]
        unsafe fn store_transposed(self, out: &Quantized, place: BlockPlace, patch: &Patch, scale: Scale) {
            // Row `nth` of a patch of the result, swizzled so that neither side has bank conflicts.
            let at = |down: u32, across: u32, nth: usize| {
                self.transposed + (down * PATCH + nth as u32) * BLOCK + (across ^ down) * PATCH
            };
            let down = self.thread / SIDE;
            let across = self.thread % SIDE;
            let divided = patch.map(|row| divide(row, scale));
            for nth in 0..8 {
                store_shared(at(across, down, nth), 8, round(divided.map(|row| Bf16::get(&row, nth))));
            }
            self.sync();
            let mirrored = BlockPlace { down: place.across, across: place.down };
            let rounded =
                from_fn(|nth| load_shared_pair(at(down, across, nth))).map(|[low, high]| [low, high, 0, 0]);
            self.store_patch(&out.values, mirrored, rounded);
            if self.thread == 0 {
                store_f32(F32::at(&out.scales, mirrored.down.into(), mirrored.across.into()), scale.scale);
            }
        }

        /// Quantises one block into `copies`. Its patches must be zeros outside the matrix. The whole team calls it.
        /// The team may go on to another block with no barrier between, unless `copies` has only an `out` that is
        /// scaled by blocks.
        #[inline(always)]
        pub unsafe fn round_block(self, copies: &Fp8Copies, place: BlockPlace, patch: &Patch) {
            let Fp8Copies { out, transposed } = copies;
            let of_rows = largest_in_rows(patch);
            let by_rows = out.shared_rows_log2() == 0;
            let needs_block = transposed.values.is_present() || !by_rows;
            let of_block = if needs_block { self.largest(of_rows.into_iter().fold(0, u32::max)) } else { 0 };
            if out.values.is_present() {
                self.store_rows(out, place, patch, if by_rows { of_rows } else { [of_block; 8] });
            }
            if transposed.values.is_present() {
                self.store_transposed(transposed, place, patch, Scale::covering(of_block));
            }
        }
    }

    #[inline(always)]
    pub unsafe fn quantize<const FROM_FP8: bool>(args: KernelParam<QuantizeArgs>) {
        const { assert!(TEAM_THREADS == crate::sweep::THREADS) };
        let QuantizeArgs { input, copies } = args.read();
        let team = Team { thread: thread(), transposed: shared(), of_warps: shared() + BLOCK * BLOCK };
        let blocks_across = (input.values.cols as u32).div_ceil(BLOCK).max(1);
        let place = BlockPlace { down: block() / blocks_across, across: block() % blocks_across };
        team.round_block(&copies, place, &load_patch::<FROM_FP8>(team, &input, place));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_is_the_least_power_of_two_that_fits() {
        let scale = |largest: f32| Scale::covering(magnitude(largest)).scale;
        assert_eq!([448.0, 448f32.next_up(), -224.0, 1.0].map(scale), [1.0, 2.0, 0.5, 1.0 / 256.0]);
        assert_eq!([0.0, 1e-38].map(scale), [f32::MIN_POSITIVE; 2]);
        assert!([f32::INFINITY, f32::NAN].map(scale).iter().all(|scale| scale.is_nan()));
        for largest in [0.0, 3e-20, 1.0, f32::MAX] {
            let Scale { scale, reciprocal } = Scale::covering(magnitude(largest));
            assert!(scale * reciprocal == 1.0 && largest * reciprocal <= 448.0);
        }
    }
}
