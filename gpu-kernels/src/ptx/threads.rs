//! Thread indices, warp shuffles and votes, block barriers and clocks.

use core::arch::{asm, global_asm};

global_asm!(".extern .shared .align 1024 .b8 dynamic_shared[];");

macro_rules! constant_register {
    ($(#[$doc:meta])* $name:ident = $source:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() -> u32 {
            let value;
            // SAFETY: reads a value that is fixed for the thread's life.
            unsafe { asm!(concat!("mov.u32 {}, ", $source, ";"), out(reg32) value, options(pure, nomem, nostack)) };
            value
        }
    };
}

constant_register!(
    /// The thread's index in its block.
    thread = "%tid.x"
);
constant_register!(
    /// The thread's index in its warp.
    lane = "%laneid"
);
constant_register!(
    /// The block's index in the grid.
    block = "%ctaid.x"
);
constant_register!(
    /// The number of blocks in the grid.
    blocks = "%nctaid.x"
);
constant_register!(
    /// The start of the block's shared memory, a multiple of 1024.
    shared = "dynamic_shared"
);

/// The warp's index in its block, in a form that ptxas knows to be uniform. The whole warp calls it.
#[inline(always)]
pub unsafe fn warp() -> u32 {
    broadcast(thread() / 32)
}

/// One lane's value. The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle(lane: u32, value: u32) -> u32 {
    let result;
    asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) result, in(reg32) value, in(reg32) lane);
    result
}

/// [`shuffle`] for an address.
#[inline(always)]
pub unsafe fn shuffle_u64(lane: u32, value: u64) -> u64 {
    u64::from(shuffle(lane, (value >> 32) as u32)) << 32 | u64::from(shuffle(lane, value as u32))
}

/// Lane 0's value, which ptxas may keep in a uniform register. The whole warp calls it.
#[inline(always)]
pub unsafe fn broadcast(value: u32) -> u32 {
    shuffle(0, value)
}

/// The same value, which ptxas must keep in a register and cannot work out again in a loop. The whole warp calls it.
#[inline(always)]
pub unsafe fn pin_in_register(value: u32) -> u32 {
    shuffle(lane(), value)
}

/// Whether any lane passes `true`. The whole warp calls it.
#[inline(always)]
pub unsafe fn warp_any(flag: bool) -> bool {
    let any: u32;
    asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.any.pred p, p, -1; selp.u32 {0}, 1, 0, p; }}",
        out(reg32) any, in(reg32) u32::from(flag));
    any != 0
}

/// The sum over the warp, in a fixed order, in every lane. The whole warp calls it.
#[inline(always)]
pub unsafe fn warp_sum(mut value: f32) -> f32 {
    for distance in [16u32, 8, 4, 2, 1] {
        value += shuffle_xor(value, distance);
    }
    value
}

/// Orders the warp's memory accesses. The whole warp calls it.
#[inline(always)]
pub unsafe fn sync_warp() {
    asm!("bar.warp.sync -1;");
}

/// Orders the block's memory accesses. The whole block calls it.
#[inline(always)]
pub unsafe fn sync_block() {
    asm!("barrier.sync 0;");
}

/// [`sync_block`], which also tells every thread whether any passed `true`.
#[inline(always)]
pub unsafe fn sync_block_any(flag: bool) -> bool {
    let any: u32;
    asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; barrier.red.or.pred p, 0, p; selp.u32 {0}, 1, 0, p; }}",
        out(reg32) any, in(reg32) u32::from(flag));
    any != 0
}

/// Nanoseconds on a clock that the whole GPU shares.
#[inline(always)]
pub fn global_timer() -> u64 {
    let time;
    // SAFETY: reads a register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) time, options(nomem, nostack)) };
    time
}

/// The multiprocessor's count of cycles.
#[inline(always)]
pub fn clock64() -> u64 {
    let count;
    // SAFETY: reads a register.
    unsafe { asm!("mov.u64 {}, %clock64;", out(reg64) count, options(nomem, nostack)) };
    count
}

/// Ends the kernel with an error.
pub fn trap() -> ! {
    // SAFETY: nothing runs afterwards.
    unsafe { asm!("trap;", options(noreturn)) }
}

/// The value of the lane whose index differs from this one's in the bits of `mask`. The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle_xor(value: f32, mask: u32) -> f32 {
    let other;
    asm!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", out(reg32) other, in(reg32) value, in(reg32) mask);
    other
}

/// The largest of the warp's values, in every lane. The whole warp calls it.
#[inline(always)]
pub unsafe fn warp_max(value: u32) -> u32 {
    let largest;
    asm!("redux.sync.max.u32 {}, {}, -1;", out(reg32) largest, in(reg32) value);
    largest
}

/// The mask of the lanes that pass the same value as this one. The whole warp calls it.
#[inline(always)]
pub unsafe fn match_any(value: u32) -> u32 {
    let mask;
    asm!("match.any.sync.b32 {}, {}, -1;", out(reg32) mask, in(reg32) value);
    mask
}

/// [`sync_block`] for `THREADS` threads of the block, at a barrier of their own. A warp skips it, with no branch, unless
/// it is `wanted`.
#[inline(always)]
pub unsafe fn sync_named_if<const BARRIER: u32, const THREADS: u32>(wanted: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p bar.sync {}, {}; }}",
        in(reg32) u32::from(wanted), const BARRIER, const THREADS);
}

/// [`sync_named_if`] that no warp skips, at a barrier that is known only at run time.
#[inline(always)]
pub unsafe fn sync_named<const THREADS: u32>(barrier: u32) {
    asm!("bar.sync {}, {};", in(reg32) barrier, const THREADS);
}

/// Counts at the barrier of [`sync_named`], and goes on without waiting for the others.
#[inline(always)]
pub unsafe fn arrive_named<const THREADS: u32>(barrier: u32) {
    asm!("bar.arrive {}, {};", in(reg32) barrier, const THREADS);
}

/// [`sync_named_if`] that no warp skips, which also tells each of its threads whether any passed `true`.
#[inline(always)]
pub unsafe fn sync_named_any<const BARRIER: u32, const THREADS: u32>(flag: bool) -> bool {
    let any: u32;
    asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; bar.red.or.pred p, {2}, {3}, p; selp.u32 {0}, 1, 0, p; }}",
        out(reg32) any, in(reg32) u32::from(flag), const BARRIER, const THREADS);
    any != 0
}
