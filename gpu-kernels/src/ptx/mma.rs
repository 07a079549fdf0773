//! The warp-wide matrix instructions and asynchronous copies of sm_80.

use super::Raw;
use core::arch::asm;

/// Starts copying 16 bytes to shared memory, if it is `wanted`.
#[inline(always)]
pub unsafe fn cp_async_if(wanted: bool, to: u32, from: u64) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p cp.async.cg.shared.global.L2::128B [{}], [{}], 16; }}",
        in(reg32) u32::from(wanted), in(reg32) to, in(reg64) from);
}

/// Closes a group of this thread's copies.
#[inline(always)]
pub unsafe fn cp_async_commit() {
    asm!("cp.async.commit_group;");
}

/// Waits until at most `PENDING` of this thread's groups are unfinished.
#[inline(always)]
pub unsafe fn cp_async_wait<const PENDING: u32>() {
    asm!("cp.async.wait_group {};", const PENDING);
}

macro_rules! ldmatrix {
    ($(#[$doc:meta])* $name:ident = $shape:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name(address: u32) -> Raw {
            let mut r = [0; 4];
            asm!(concat!("ldmatrix.sync.aligned.", $shape, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) r[0], out(reg32) r[1], out(reg32) r[2], out(reg32) r[3], in(reg32) address);
            r
        }
    };
}

ldmatrix!(
    /// Loads four blocks of 8 rows of 16 bytes. Lane `8 q + r` names row `r` of block `q`. The whole warp calls it.
    ldmatrix = "m8n8.x4"
);
ldmatrix!(
    /// [`ldmatrix`], with each block transposed.
    ldmatrix_trans = "m8n8.x4.trans"
);

macro_rules! mma {
    ($(#[$doc:meta])* $name:ident = $shape:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name(c: &mut [f32; 4], a: Raw, b: [u32; 2]) {
            asm!(concat!("mma.sync.aligned.", $shape, " {{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}},",
                    " {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"),
                inout(reg32) c[0], inout(reg32) c[1], inout(reg32) c[2], inout(reg32) c[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
                options(nomem, nostack));
        }
    };
}

mma!(
    /// `c += a b` for 16 x 8 x 16 in bf16. The whole warp calls it.
    mma_bf16 = "m16n8k16.row.col.f32.bf16.bf16.f32"
);
mma!(
    /// `c += a b` for 16 x 8 x 8 in TF32, which ignores each input's low 13 bits. The whole warp calls it.
    mma_tf32 = "m16n8k8.row.col.f32.tf32.tf32.f32"
);

/// Starts copying a word to shared memory if it `exists`, and writes 0 there otherwise.
#[inline(always)]
pub unsafe fn cp_async_word_or_zero(exists: bool, to: u32, from: u64) {
    asm!("cp.async.ca.shared.global [{}], [{}], 4, {};",
        in(reg32) to, in(reg64) from, in(reg32) if exists { 4u32 } else { 0 });
}
