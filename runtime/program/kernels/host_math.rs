//! Arithmetic for the CPU twins that the compiler can vectorise. No result depends on the width of the vectors.

use crate::program::DType;
use crate::values::round;
use std::array::from_fn;

/// The number of independent accumulators in a reduction, enough to fill a few SIMD registers.
const LANES: usize = 16;

/// Runs `work` with the widest vectors and the fused multiply-add of this CPU. Only code that is inlined into it gains,
/// so mark closures and the functions that they call `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    struct Vectorised<F>(F);
    impl<T, F: FnOnce() -> T> pulp::WithSimd for Vectorised<F> {
        type Output = T;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> T {
            self.0()
        }
    }
    pulp::Arch::new().dispatch(Vectorised(work))
}

/// The sum in f64 of `term` at each index of equally long lists.
#[inline(always)]
pub fn sum_of<const N: usize>(lists: [&[f32]; N], term: impl Fn([f32; N]) -> f64) -> f64 {
    let length = lists[0].len();
    let chunks = lists.map(|list| &list.as_chunks::<LANES>().0[..length / LANES]);
    let mut sums = [0.0; LANES];
    for chunk in 0..length / LANES {
        let chunks = chunks.map(|chunks| &chunks[chunk]);
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum += term(from_fn(|list| chunks[list][lane]));
        }
    }
    let mut sum = sums.iter().fold(0.0, |sum, lane| sum + lane);
    for index in length / LANES * LANES..length {
        sum += term(lists.map(|list| list[index]));
    }
    sum
}

/// The largest of `floor` and the values that are not NaN.
#[inline(always)]
pub fn max_of(floor: f32, values: &[f32]) -> f32 {
    let larger = |max: f32, &value: &f32| if value > max { value } else { max };
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut maxima = [floor; LANES];
    for chunk in chunks {
        maxima = from_fn(|lane| larger(maxima[lane], &chunk[lane]));
    }
    maxima.iter().chain(rest).fold(floor, larger)
}

/// 2 to the power `x`, within two roundings as on the GPU. It is 0 below -126.5, and infinite above 127.5.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    /// `ln(2)^n / n!`, from n = 7 down.
    const SERIES: [f32; 8] = [
        1.5252734e-5,
        1.540353e-4,
        1.3333558e-3,
        9.618129e-3,
        0.05550411,
        0.2402265,
        std::f32::consts::LN_2,
        1.0,
    ];
    /// Adding this rounds `x` to an integer `n`, and leaves the exponent field of `2^n` in the sum's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    let x = x.clamp(-127.0, 128.0);
    let rounded = x + ROUNDER;
    let fraction = x - (rounded - ROUNDER);
    let mut series = SERIES[0];
    for coefficient in &SERIES[1..] {
        series = series.mul_add(fraction, *coefficient);
    }
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// Rounds numbers as a store and a load would.
#[inline(always)]
pub fn round_all(dtype: DType, values: &mut [f32]) {
    if dtype != DType::F32 {
        values.iter_mut().for_each(|value| *value = round(dtype, *value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_within_two_roundings_and_keeps_special_values() {
        for x in (-125_000..127_000).map(|i| i as f32 / 999.0) {
            let exact = f64::from(x).exp2();
            assert!((f64::from(exp2(x)) - exact).abs() <= 1.2e-7 * exact, "2^{x}");
        }
        assert_eq!([f32::NEG_INFINITY, -200.0, 0.0, 200.0].map(exp2), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
