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
