//! Scalar functions. The host runs the same formulas, so they are tested without a GPU.
//!
//! The polynomials are minimax fits, highest power first.

#[cfg(target_arch = "nvptx64")]
pub use crate::ptx::{exp2, fma, reciprocal, sqrt};
#[cfg(not(target_arch = "nvptx64"))]
pub use host::{exp2, fma, reciprocal, sqrt};

#[cfg(not(target_arch = "nvptx64"))]
mod host {
    /// `a * b + c`, rounded once.
    #[inline]
    pub fn fma(a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// 2 to the power `x`.
    #[inline]
    pub fn exp2(x: f32) -> f32 {
        x.exp2()
    }

    /// `1 / x`.
    #[inline]
    pub fn reciprocal(x: f32) -> f32 {
        x.recip()
    }

    /// The square root.
    #[inline]
    pub fn sqrt(x: f32) -> f32 {
        x.sqrt()
    }
}

use core::f32::consts::{LN_2, LOG2_E};

#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, &c| fma(sum, x, c))
}

/// `erfc(t / sqrt 2) / 2` for `t >= 0`, within 2e-7.
///
/// The polynomial is its base-2 logarithm. It keeps falling beyond the fitted range, so no input needs a clamp.
#[inline(always)]
fn normal_tail(t: f32) -> f32 {
    const LOG2_TAIL: [f32; 9] = [
        -4.096511e-7,
        7.4017125e-6,
        -2.0499665e-5,
        -5.643598e-4,
        7.6409234e-3,
        -0.05289155,
        -0.45908713,
        -1.151117,
        -1.0,
    ];
    exp2(polynomial(t, LOG2_TAIL))
}

/// The exact GELU, `x (1 + erf(x / sqrt 2)) / 2`.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    fma(-x.abs(), normal_tail(x.abs()), x.max(0.0))
}

/// The derivative of [`gelu`].
#[inline(always)]
pub fn gelu_slope(x: f32) -> f32 {
    const LOG2_PEAK: f32 = -1.325748; // log2(1 / sqrt(2 pi))
    let tail = normal_tail(x.abs());
    let density = exp2(fma(x * x, -0.5 * LOG2_E, LOG2_PEAK));
    fma(x, density, if x < 0.0 { tail } else { 1.0 - tail })
}

/// `x sigmoid(x)` and its derivative.
#[inline(always)]
pub fn silu_and_slope(x: f32) -> (f32, f32) {
    let sigmoid = reciprocal(1.0 + exp2(-LOG2_E * x));
    let silu = x * sigmoid;
    (silu, fma(silu, 1.0 - sigmoid, sigmoid))
}

/// The natural logarithm of a positive normal number, with the same bits on host and device.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    const SERIES: [f32; 8] =
        [0.14026438, -0.1538864, 0.13995792, -0.16415945, 0.2001117, -0.2500782, 0.33333197, -0.49999937];
    // x = 2^exponent (1 + m), with |m| <= 1/3.
    let exponent = (x.to_bits() as i32 - (2.0f32 / 3.0).to_bits() as i32) >> 23;
    let m = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32) - 1.0;
    fma(exponent as f32, LN_2, fma(polynomial(m, SERIES) * m, m, m))
}

/// The sine of `angle / 2^32` turns, with the same bits on host and device.
#[inline(always)]
pub fn sin_turns(angle: u32) -> f32 {
    const SERIES: [f32; 5] = [39.71087, -76.57499, 81.602234, -41.34168, core::f32::consts::TAU];
    let signed = angle as i32;
    let folded = if signed.unsigned_abs() > 1 << 30 { i32::MIN.wrapping_sub(signed) } else { signed };
    let turns = folded as f32 / 4_294_967_296.0;
    turns * polynomial(turns * turns, SERIES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logarithm_is_within_two_roundings() {
        for x in (1..=100_000).map(|i| i as f32 / 1e5).chain([1.1e-10, 0.99999994]) {
            let exact = f64::from(x).ln();
            assert!((f64::from(ln(x)) - exact).abs() <= 2e-7 * exact.abs(), "ln {x}");
        }
    }

    #[test]
    fn the_sine_is_right_in_every_quadrant() {
        for angle in (0..=u32::MAX).step_by(65_521).chain([1 << 30, 1 << 31, 3 << 30]) {
            let exact = (f64::from(angle) / 2f64.powi(32) * core::f64::consts::TAU).sin();
            assert!((f64::from(sin_turns(angle)) - exact).abs() < 3e-7, "angle {angle}");
        }
    }
}
