//! Arithmetic and conversions that `core` lacks or does not reach.

use core::arch::asm;

/// Defines a function of registers that has no effect but its result.
macro_rules! pure {
    ($(#[$doc:meta])* $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $text:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name($($arg: $type),*) -> $result {
            let result;
            // SAFETY: the instruction touches only these registers.
            unsafe { asm!($text, out(reg32) result, $(in(reg32) $arg,)* options(pure, nomem, nostack)) };
            result
        }
    };
}

pure!(
    /// `a * b + c`, rounded once.
    fma(a: f32, b: f32, c: f32) -> f32 = "fma.rn.f32 {}, {}, {}, {};"
);
pure!(
    /// 2 to the power `x`, within two roundings. Subnormal results become 0.
    exp2(x: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};"
);
pure!(
    /// `1 / x`, within one rounding.
    reciprocal(x: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};"
);
pure!(
    /// The square root, correctly rounded.
    sqrt(x: f32) -> f32 = "sqrt.rn.f32 {}, {};"
);
pure!(
    /// Two numbers rounded to bf16, in one word.
    pack_bf16(low: f32, high: f32) -> u32 = "cvt.rn.bf16x2.f32 {0}, {2}, {1};"
);
pure!(
    /// Adds two pairs of bf16, rounding to the nearest. It needs sm_90.
    add_bf16x2(a: u32, b: u32) -> u32 = "add.rn.bf16x2 {}, {}, {};"
);
pure!(
    /// Multiplies two pairs of bf16, rounding to the nearest. It needs sm_90.
    mul_bf16x2(a: u32, b: u32) -> u32 = "mul.rn.bf16x2 {}, {}, {};"
);
pure!(
    /// The larger magnitudes of two pairs of bf16, with either sign, or NaN if one is NaN. It needs sm_86.
    larger_magnitudes_bf16x2(a: u32, b: u32) -> u32 = "max.NaN.xorsign.abs.bf16x2 {}, {}, {};"
);
pure!(
    /// The low halves of two words, in one.
    low_halves(low: u32, high: u32) -> u32 = "prmt.b32 {}, {}, {}, 0x5410;"
);
pure!(
    /// The high halves of two words, in one.
    high_halves(low: u32, high: u32) -> u32 = "prmt.b32 {}, {}, {}, 0x7632;"
);
pure!(
    /// Two numbers rounded to f16, in one word.
    pack_f16(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 {0}, {2}, {1};"
);
pure!(
    /// The f16 in a word's low half.
    widen_f16(word: u32) -> f32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}"
);
pure!(
    /// The same value, which the compiler can no longer see through. A loop that starts from it stays rolled.
    opaque(value: u32) -> u32 = "mov.b32 {}, {};"
);
pure!(
    /// The base-2 logarithm, within about 2^-22.
    log2(x: f32) -> f32 = "lg2.approx.ftz.f32 {}, {};"
);
pure!(
    /// The bits of the nearest `i32`. It saturates, and NaN becomes 0.
    round_to_i32(x: f32) -> u32 = "cvt.rni.s32.f32 {}, {};"
);

/// Returns `value` through a volatile move, so that the compiler cannot hoist what is computed from it out of a loop.
#[inline(always)]
pub fn computed_here(value: u32) -> u32 {
    let result;
    // SAFETY: the instruction touches only these registers.
    unsafe { asm!("mov.b32 {}, {};", out(reg32) result, in(reg32) value, options(nomem, nostack)) };
    result
}

/// Two words as one, with no arithmetic on 64 bits.
#[inline(always)]
pub fn join_words(low: u32, high: u32) -> u64 {
    let result;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("mov.b64 {}, {{{}, {}}};", out(reg64) result, in(reg32) low, in(reg32) high, options(pure, nomem, nostack))
    };
    result
}
pure!(
    /// `a * b - c`, rounded once. Negating `c` outside would cost an instruction.
    fma_minus(a: f32, b: f32, c: f32) -> f32 = "{{ .reg .f32 n; neg.f32 n, {3}; fma.rn.f32 {0}, {1}, {2}, n; }}"
);
pure!(
    /// Four numbers rounded to E4M3, in one word with the first in its lowest byte. It saturates, and needs sm_89.
    pack_e4m3(a: f32, b: f32, c: f32, d: f32) -> u32 = "{{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, {2}, {1}; cvt.rn.satfinite.e4m3x2.f32 h, {4}, {3}; mov.b32 {0}, {{l, h}}; }}"
);
pure!(
    /// The E4M3 in a word's lowest byte. It needs sm_89.
    widen_e4m3(word: u32) -> f32 = "{{ .reg .b16 l, h; .reg .b32 both; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 both, l; mov.b32 {{l, h}}, both; cvt.f32.f16 {0}, l; }}"
);
