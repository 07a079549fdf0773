//! Loads and stores that order nothing.

use core::arch::asm;

/// Up to 16 bytes as they were loaded.
pub type Raw = [u32; 4];

/// Loads `bytes` (2, 4, 8 or 16, known at compile time) from an address aligned to them.
#[inline(always)]
pub unsafe fn load(address: u64, bytes: usize) -> Raw {
    let mut r = [0; 4];
    match bytes {
        2 => asm!("ld.global.u16 {}, [{}];", out(reg32) r[0], in(reg64) address),
        4 => asm!("ld.global.b32 {}, [{}];", out(reg32) r[0], in(reg64) address),
        8 => asm!("ld.global.v2.b32 {{{}, {}}}, [{}];", out(reg32) r[0], out(reg32) r[1], in(reg64) address),
        _ => asm!("ld.global.v4.b32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) r[0], out(reg32) r[1], out(reg32) r[2], out(reg32) r[3], in(reg64) address),
    }
    r
}

/// Stores `bytes` (2, 4, 8 or 16, known at compile time) at an address aligned to them.
#[inline(always)]
pub unsafe fn store(address: u64, bytes: usize, r: Raw) {
    match bytes {
        2 => asm!("st.global.u16 [{}], {};", in(reg64) address, in(reg32) r[0]),
        4 => asm!("st.global.b32 [{}], {};", in(reg64) address, in(reg32) r[0]),
        8 => asm!("st.global.v2.b32 [{}], {{{}, {}}};", in(reg64) address, in(reg32) r[0], in(reg32) r[1]),
        _ => asm!("st.global.v4.b32 [{}], {{{}, {}, {}, {}}};",
            in(reg64) address, in(reg32) r[0], in(reg32) r[1], in(reg32) r[2], in(reg32) r[3]),
    }
}

/// Loads 16 bytes if it is `wanted`, and is zeros otherwise, with no branch.
#[inline(always)]
pub unsafe fn load_if(wanted: bool, address: u64) -> Raw {
    let mut r = [0; 4];
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p ld.global.v4.b32 {{{}, {}, {}, {}}}, [{}]; }}",
        in(reg32) u32::from(wanted), inout(reg32) r[0], inout(reg32) r[1], inout(reg32) r[2], inout(reg32) r[3],
        in(reg64) address);
    r
}

/// Stores 8 bytes, if it is `wanted`, with no branch.
#[inline(always)]
pub unsafe fn store_pair_if(wanted: bool, address: u64, [low, high]: [u32; 2]) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p st.global.v2.b32 [{}], {{{}, {}}}; }}",
        in(reg32) u32::from(wanted), in(reg64) address, in(reg32) low, in(reg32) high);
}

/// Stores 16 bytes, if it is `wanted`, with no branch.
#[inline(always)]
pub unsafe fn store_if(wanted: bool, address: u64, r: Raw) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p st.global.v4.b32 [{}], {{{}, {}, {}, {}}}; }}",
        in(reg32) u32::from(wanted), in(reg64) address, in(reg32) r[0], in(reg32) r[1], in(reg32) r[2], in(reg32) r[3]);
}

/// Loads a word.
#[inline(always)]
pub unsafe fn load_u32(address: u64) -> u32 {
    load(address, 4)[0]
}

/// Stores a word.
#[inline(always)]
pub unsafe fn store_u32(address: u64, value: u32) {
    store(address, 4, [value, 0, 0, 0]);
}

/// Loads a number.
#[inline(always)]
pub unsafe fn load_f32(address: u64) -> f32 {
    f32::from_bits(load_u32(address))
}

/// Stores a number.
#[inline(always)]
pub unsafe fn store_f32(address: u64, value: f32) {
    store_u32(address, value.to_bits());
}

/// Loads two words as one.
#[inline(always)]
pub unsafe fn load_u64(address: u64) -> u64 {
    let [low, high, ..] = load(address, 8);
    u64::from(high) << 32 | u64::from(low)
}

/// Stores two words as one.
#[inline(always)]
pub unsafe fn store_u64(address: u64, value: u64) {
    store(address, 8, [value as u32, (value >> 32) as u32, 0, 0]);
}

/// Starts bringing a line into L2 if it is `wanted`, with no branch.
#[inline(always)]
pub unsafe fn prefetch_if(wanted: bool, address: u64) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p prefetch.global.L2 [{}]; }}",
        in(reg32) u32::from(wanted), in(reg64) address);
}

/// If it is `wanted`, stores four numbers, or adds them to memory without waiting for it. Adding turns subnormals
/// into 0, and needs sm_90.
#[inline(always)]
pub unsafe fn store_or_add_f32x4(wanted: bool, add: bool, address: u64, r: Raw) {
    asm!("{{ .reg .pred w, a, s; setp.ne.u32 w, {0}, 0; setp.ne.and.u32 a|s, {1}, 0, w;",
        "@a red.global.add.v4.f32 [{2}], {{{3}, {4}, {5}, {6}}}; @s st.global.v4.f32 [{2}], {{{3}, {4}, {5}, {6}}}; }}",
        in(reg32) u32::from(wanted), in(reg32) u32::from(add), in(reg64) address,
        in(reg32) r[0], in(reg32) r[1], in(reg32) r[2], in(reg32) r[3]);
}

/// Loads a word of shared memory.
#[inline(always)]
pub unsafe fn load_shared_u32(address: u32) -> u32 {
    let value;
    asm!("ld.shared.b32 {}, [{}];", out(reg32) value, in(reg32) address);
    value
}

/// Loads two words of shared memory as one.
#[inline(always)]
pub unsafe fn load_shared_pair(address: u32) -> [u32; 2] {
    let mut r = [0; 2];
    asm!("ld.shared.v2.b32 {{{}, {}}}, [{}];", out(reg32) r[0], out(reg32) r[1], in(reg32) address);
    r
}

/// Loads 16 bytes of shared memory.
#[inline(always)]
pub unsafe fn load_shared(address: u32) -> Raw {
    let mut r = [0; 4];
    asm!("ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) r[0], out(reg32) r[1], out(reg32) r[2], out(reg32) r[3], in(reg32) address);
    r
}

/// Stores `bytes` (4, 8 or 16, known at compile time) in shared memory.
#[inline(always)]
pub unsafe fn store_shared(address: u32, bytes: usize, r: Raw) {
    match bytes {
        4 => asm!("st.shared.b32 [{}], {};", in(reg32) address, in(reg32) r[0]),
        8 => asm!("st.shared.v2.b32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) r[0], in(reg32) r[1]),
        _ => asm!("st.shared.v4.b32 [{}], {{{}, {}, {}, {}}};",
            in(reg32) address, in(reg32) r[0], in(reg32) r[1], in(reg32) r[2], in(reg32) r[3]),
    }
}

/// Loads 16 bytes that will not be needed again, past L1.
#[inline(always)]
pub unsafe fn load_streaming(address: u64) -> Raw {
    let mut r = [0; 4];
    asm!("ld.global.L1::no_allocate.L2::256B.v4.b32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) r[0], out(reg32) r[1], out(reg32) r[2], out(reg32) r[3], in(reg64) address);
    r
}

/// Loads up to 16 `bytes` an element at a time, for addresses and lengths that a vector load does not suit. The rest
/// is zeros.
#[inline(always)]
pub unsafe fn load_elements(from: u64, bytes: u32, element_bytes: u32) -> Raw {
    let mut words = [0; 4];
    if bytes > 0 {
        for element in 0..16 / element_bytes {
            let offset = element * element_bytes;
            let bits =
                if offset < bytes { load(from + u64::from(offset), element_bytes as usize)[0] } else { 0 };
            words[offset as usize / 4] |= bits << (offset % 4 * 8);
        }
    }
    words
}

/// Loads 16 bytes from an even address if they are `wanted`, as the aligned words that hold them, for [`realign`]. It
/// reads no byte beside them.
#[inline(always)]
pub unsafe fn load_words_around(wanted: bool, from: u64) -> [u32; 5] {
    let mut w = [0; 5];
    asm!("{{ .reg .pred w, odd, even; setp.ne.u32 w, {wanted}, 0; setp.ne.and.u32 odd|even, {offset}, 0, w;",
        "@even ld.global.b32 {0}, [{at}]; @odd ld.global.u16 {0}, [{at} + 2]; @w ld.global.b32 {1}, [{at} + 4];",
        "@w ld.global.b32 {2}, [{at} + 8]; @w ld.global.b32 {3}, [{at} + 12]; @odd ld.global.u16 {4}, [{at} + 16]; }}",
        inout(reg32) w[0], inout(reg32) w[1], inout(reg32) w[2], inout(reg32) w[3], inout(reg32) w[4],
        wanted = in(reg32) u32::from(wanted), offset = in(reg32) from as u32 % 4, at = in(reg64) from & !3);
    w
}

/// The 16 bytes at `from`, out of what [`load_words_around`] gave.
#[inline(always)]
pub fn realign(mut words: [u32; 5], from: u64) -> Raw {
    let shift = from as u32 % 4 * 8;
    words[0] <<= shift;
    core::array::from_fn(|nth| ((u64::from(words[nth + 1]) << 32 | u64::from(words[nth])) >> shift) as u32)
}
