//! A warp's arithmetic on one stage.

use super::TILINGS;
use crate::element::add;
use crate::matrix::DType;
use crate::ptx::*;

/// A thread's sums: for each 16 rows and each 8 columns of its warp, four. A tiling uses as many as it needs.
pub type Sums = [[[f32; 4]; 8]; 4];

/// Adds a stage's products. `a(i, slice)` and `b(j, slice)` load the warp's `i`th and `j`th 16 rows and columns.
#[inline(always)]
pub unsafe fn multiply<const T: usize>(
    sums: &mut Sums,
    a: impl Fn(u32, u32) -> Raw,
    b: impl Fn(u32, u32) -> Raw,
) {
    let tiling = const { TILINGS[T] };
    let [down, across] = tiling.fragments.map(|count| count as usize);
    if tiling.dtype == DType::Bf16 {
        for slice in 0..tiling.slices {
            let bs: [Raw; 4] = core::array::from_fn(|j| b(j as u32, slice));
            for i in 0..down {
                let a = a(i as u32, slice);
                for j in 0..2 * across {
                    mma_bf16(&mut sums[i][j], a, half(bs[j / 2], j));
                }
            }
        }
        return;
    }
    for pair in 0..tiling.slices / 2 {
        let slices = [2 * pair, 2 * pair + 1];
        let bs: [[Split; 2]; 2] =
            core::array::from_fn(|j| slices.map(|slice| Split::new(b(j as u32, slice))));
        for i in 0..down {
            let products = Split::products(slices.map(|slice| Split::new(a(i as u32, slice))), &bs);
            for j in 0..4 {
                sums[i][j] = add(sums[i][j], products[j]);
            }
        }
    }
}

/// The fragment of B for an even or odd 8 columns.
#[inline(always)]
fn half(both: Raw, j: usize) -> [u32; 2] {
    [both[j % 2 * 2], both[j % 2 * 2 + 1]]
}

/// f32 fragments as the sum of two TF32 ones.
#[derive(Clone, Copy)]
struct Split {
    big: Raw,
    small: Raw,
}

impl Split {
    #[inline(always)]
    fn new(values: Raw) -> Self {
        // Rounding, where TF32 would truncate, leaves a remainder of either sign that it holds all but exactly.
        let big = values.map(|bits| bits.wrapping_add(0x1000) & 0xffff_e000);
        Self {
            big,
            small: core::array::from_fn(|i| (f32::from_bits(values[i]) - f32::from_bits(big[i])).to_bits()),
        }
    }

    /// The products of 16 rows by 32 columns over two slices, with three TF32 products for each f32 one.
    ///
    /// Tensor cores truncate as they accumulate, and over a long `k` that bias would swamp f32's accuracy. So each
    /// pair of slices starts from 0, small terms first, and the caller adds the result with proper rounding.
    #[inline(always)]
    unsafe fn products(a: [Self; 2], b: &[[Self; 2]; 2]) -> [[f32; 4]; 4] {
        let mut products = [[0.0; 4]; 4];
        let mut term = |a: Raw, b: [Raw; 2]| {
            for j in 0..4 {
                mma_tf32(&mut products[j], a, half(b[j / 2], j));
            }
        };
        for s in 0..2 {
            term(a[s].small, [b[0][s].big, b[1][s].big]);
            term(a[s].big, [b[0][s].small, b[1][s].small]);
        }
        for s in 0..2 {
            term(a[s].big, [b[0][s].big, b[1][s].big]);
        }
        products
    }
}
