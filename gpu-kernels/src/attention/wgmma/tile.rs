//! Tiles in shared memory, and a warpgroup's GEMMs on them.

use crate::attention::tiles::DocumentTile;
use crate::element::{Bf16, Scalar};
use crate::gemm::{K_MAJOR, MN_MAJOR};
use crate::matrix::Mat;
use crate::ptx::*;
use core::array::from_fn;

/// A row of a slab: 64 elements, swizzled in chunks of 16 bytes.
const ROW_BYTES: u32 = 128;

/// Rows of bf16 in shared memory, stored as slabs of 64 columns.
#[derive(Clone, Copy)]
pub struct SharedTile {
    address: u32,
    /// Bytes from one slab to the next.
    slab_bytes: u32,
}

/// A warp's 16 rows in bf16, as the A operand of `wgmma`: one fragment for every 16 columns.
pub type RegisterTile = [Raw; 8];

/// Rounds `N` columns of accumulators to bf16.
#[inline(always)]
pub fn to_bf16<const N: u32>(values: &Accumulators) -> RegisterTile {
    from_fn(
        |nth| {
            if nth < N as usize / 16 { Bf16::narrow::<8>(from_fn(|i| values[8 * nth + i])) } else { [0; 4] }
        },
    )
}

impl SharedTile {
    /// The tile of `rows` rows that is `offset` bytes into shared memory, a multiple of 1024.
    #[inline(always)]
    pub fn new(offset: u32, rows: u32) -> Self {
        Self { address: shared() + offset, slab_bytes: rows * ROW_BYTES }
    }

    /// Its rows from a multiple of 8 on.
    #[inline(always)]
    pub fn rows_from(self, first: u32) -> Self {
        Self { address: self.address + first * ROW_BYTES, ..self }
    }

    /// Its columns from slab `first` on.
    #[inline(always)]
    pub fn slabs_from(self, first: u32) -> Self {
        Self { address: self.address + first * self.slab_bytes, ..self }
    }

    /// Starts loading a head of a document's tokens from `first` on, through a ragged map of `tokens` rows.
    #[inline(always)]
    pub unsafe fn load<const WIDTH: u32>(
        self,
        map: u64,
        tokens: u32,
        document: DocumentTile,
        first: u32,
        head: u32,
        barrier: MBarrier,
    ) {
        for slab in 0..WIDTH / 64 {
            let at = [
                head * WIDTH + 64 * slab,
                tokens - document.length + first,
                document.start + document.length,
            ];
            tma_load_if(true, self.slabs_from(slab).address, map, at, barrier, false);
        }
    }

    /// The `wgmma` descriptor of each 16 steps along `k`, which runs down the rows if it is `transposed`.
    #[inline(always)]
    fn descriptors(self, transposed: bool) -> impl Fn(u32) -> u64 {
        const SWIZZLE_128: u32 = 1 << 30;
        const EIGHT_ROWS: u32 = 8 * ROW_BYTES / 16;
        // Hoisted out of the main loop, a GEMM's descriptors would take more uniform registers than there are.
        let first = computed_here((self.address & 0x3ffff) / 16 + ((self.slab_bytes / 16) << 16));
        move |nth| {
            let offset =
                if transposed { nth * 16 * ROW_BYTES } else { nth / 4 * self.slab_bytes + nth % 4 * 32 };
            join_words(first + offset / 16, SWIZZLE_128 | EIGHT_ROWS)
        }
    }

    #[inline(always)]
    fn chunk(self, row: u32, chunk: u32) -> u32 {
        self.slabs_from(chunk / 8).address + row * ROW_BYTES + ((chunk % 8) ^ (row % 8)) * 16
    }

    /// Writes a warp's `N` columns to the first 16 rows. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn write<const N: u32>(self, values: &RegisterTile) {
        for nth in 0..N / 16 {
            let at = self.slabs_from(nth / 4).chunk(lane() % 16, nth % 4 * 2 + lane() / 16);
            stmatrix(at, values[nth as usize]);
        }
    }

    /// Stores a warp's first `rows` rows as a head of `to`, from `first_token` on. They pass through this tile of 16
    /// rows, so that each thread stores 16 adjacent bytes. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn store_head<const WIDTH: u32>(
        self,
        values: &Accumulators,
        to: &Mat,
        head: u32,
        first_token: u32,
        rows: u32,
    ) {
        sync_warp();
        self.write::<WIDTH>(&to_bf16::<WIDTH>(values));
        sync_warp();
        let chunks = WIDTH / 8;
        let chunk = lane() % chunks;
        let first_row = lane() / chunks;
        let first = Bf16::at(to, (first_token + first_row).into(), (head * WIDTH + 8 * chunk).into());
        for pass in 0..chunks / 2 {
            let down = pass * (32 / chunks);
            let row = first_row + down;
            store_if(
                row < rows,
                first + 2 * u64::from(down) * to.stride,
                load_shared(self.chunk(row, chunk)),
            );
        }
    }
}

#[inline(always)]
unsafe fn multiply<const N: u32, const K: u32, const TRANSPOSED: bool>(
    d: &mut Accumulators,
    a: SharedTile,
    b: SharedTile,
) {
    let a = a.descriptors(TRANSPOSED);
    let b = b.descriptors(TRANSPOSED);
    wgmma_fence();
    wgmma_overwrite::<N, TRANSPOSED>(d, a(0), b(0));
    for nth in 1..K / 16 {
        wgmma::<N, TRANSPOSED, TRANSPOSED>(d, a(nth), b(nth), 1);
    }
    wgmma_commit();
}

/// Starts `d = a b^T`, for 64 rows of `a` and `N` rows of `b`, each of `K` columns.
#[inline(always)]
pub unsafe fn start_a_bt<const N: u32, const K: u32>(d: &mut Accumulators, a: SharedTile, b: SharedTile) {
    multiply::<N, K, K_MAJOR>(d, a, b);
}

/// Starts `d = a^T b`, for 64 columns of `a` and `N` columns of `b`, each of `K` rows.
#[inline(always)]
pub unsafe fn start_at_b<const N: u32, const K: u32>(d: &mut Accumulators, a: SharedTile, b: SharedTile) {
    multiply::<N, K, MN_MAJOR>(d, a, b);
}

/// Starts `d += a b`, for `K` rows and `N` columns of `b`.
#[inline(always)]
pub unsafe fn start_adding_a_b<const N: u32, const K: u32>(
    d: &mut Accumulators,
    a: &RegisterTile,
    b: SharedTile,
) {
    let b = b.descriptors(MN_MAJOR);
    fence_registers::<N>(d);
    wgmma_fence();
    for nth in 0..K / 16 {
        wgmma_from_registers::<N>(d, a[nth as usize], b(nth));
    }
    wgmma_commit();
}
