//! The list of tiles, which is made once for a microbatch and serves all its layers.
//!
//! It is a matrix of `u32` with four columns. Row 0 holds the number of tiles, and then the start and the end of the
//! range of tokens that belong to documents. Each later row is a [`DocumentTile`]. The tiles with the most work come
//! first.

use crate::matrix::Mat;

/// Tokens in a tile.
pub const TILE_TOKENS: u32 = 128;
/// Threads in the one block of `attention_tiles`.
pub const THREADS: u32 = 1024;
/// Its shared memory: a counter for each amount of work, and one for each warp.
pub const SHARED_BYTES: u32 = 4 * (THREADS + THREADS / 32);

/// One of a document's tiles. A document of `n` tiles has one entry for each `work` from 1 to `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DocumentTile {
    /// The document's first token.
    pub start: u32,
    /// The document's number of tokens.
    pub length: u32,
    /// How many tiles the main loop visits for it, the diagonal one included: tiles of keys in the forward pass, and
    /// tiles of queries in the backward pass.
    pub work: u32,
}

impl DocumentTile {
    /// Its first token within the document, as a tile of queries.
    #[inline(always)]
    pub const fn first_query(&self) -> u32 {
        (self.work - 1) * TILE_TOKENS
    }

    /// Its first token within the document, as a tile of keys.
    #[inline(always)]
    pub const fn first_key(&self) -> u32 {
        (self.length.div_ceil(TILE_TOKENS) - self.work) * TILE_TOKENS
    }
}

/// How a column of `u32` says where the documents are.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Each token's position in its document. A document starts wherever that is 0.
    Positions,
    /// Each document's first token, and then the end of the last: FlashAttention's `cu_seqlens`. Tokens before the
    /// first and from the last on are in no document.
    Bounds,
    /// The documents are equally long. The column has a row for each, and no numbers: its width is 0.
    Even,
}

/// The argument of `attention_tiles`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionTilesArgs {
    /// A dense column.
    pub documents: Mat,
    /// The list, with a row for each token and one more.
    pub tiles: Mat,
    /// What `documents` holds.
    pub packing: Packing,
}

impl AttentionTilesArgs {
    /// The number of tokens.
    #[inline(always)]
    pub const fn tokens(&self) -> u32 {
        self.tiles.rows as u32 - 1
    }

    /// The first token and the length of the document that ends at a row of `documents`, or a length of 0. `read`
    /// gives a row. Whatever the rows hold, the document lies among the tokens.
    #[inline(always)]
    pub fn document_ending_at(&self, row: u32, read: impl Fn(u32) -> u32) -> (u32, u32) {
        match self.packing {
            Packing::Positions if row + 1 < self.tokens() && read(row + 1) != 0 => (0, 0),
            Packing::Positions => {
                let position = read(row).min(row);
                (row - position, position + 1)
            }
            Packing::Bounds => {
                let end = read(row).min(self.tokens());
                let start = read(row.saturating_sub(1)).min(end);
                (start, end - start)
            }
            Packing::Even => {
                let length = self.tokens() / (self.documents.rows as u32).max(1);
                (row * length, length)
            }
        }
    }

    /// The start and the end of the range of tokens that belong to documents.
    #[inline(always)]
    pub fn used_tokens(&self, read: impl Fn(u32) -> u32) -> (u32, u32) {
        if self.packing != Packing::Bounds {
            return (0, self.tokens());
        }
        let end = read(self.documents.rows as u32 - 1).min(self.tokens());
        (read(0).min(end), end)
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::attention::AttentionArgs;
    use crate::ptx::*;

    impl AttentionArgs {
        /// The number of tiles.
        #[inline(always)]
        pub(crate) unsafe fn tile_count(&self) -> u32 {
            load_u32(self.tiles)
        }

        #[inline(always)]
        pub(crate) unsafe fn tile(&self, index: u32) -> DocumentTile {
            let [start, length, work, _] = load(self.tiles + 16 * u64::from(index + 1), 16);
            DocumentTile { start, length, work }
        }

        /// Calls `visit` with the tokens that are in no document. Warp `warp` of the grid's `warps` gets its part.
        #[inline(always)]
        pub(crate) unsafe fn for_each_spare_token(&self, warp: u32, warps: u32, visit: impl Fn(u32)) {
            let [_, first, end, _] = load(self.tiles, 16);
            let mut spare = warp;
            while spare < self.q.rows as u32 - (end - first) {
                visit(if spare < first { spare } else { spare + (end - first) });
                spare += warps;
            }
        }

        /// Gives a token that is in no document zeros for its output and its log-sums. The whole warp calls it.
        #[inline(always)]
        pub(crate) unsafe fn zero_output(&self, token: u32) {
            zero_row(&self.out, token);
            let mut head = lane();
            while head < self.heads {
                store_f32(self.per_token(self.log_sums, head, token), 0.0);
                head += 32;
            }
        }
    }

    /// Fills a row with zeros. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn zero_row(mat: &Mat, row: u32) {
        let mut address = mat.at(row.into(), 0) + u64::from(2 * lane());
        while address < mat.at(row.into(), mat.cols) {
            store(address, 2, [0; 4]);
            address += 64;
        }
    }

    /// Calls `visit` with each tile of this thread's documents, and the address of the counter for its work.
    #[inline(always)]
    unsafe fn for_each_tile(args: &AttentionTilesArgs, visit: impl Fn(DocumentTile, u32)) {
        let mut row = thread();
        while row < args.documents.rows as u32 {
            let (start, length) = args.document_ending_at(row, |row| read(args, row));
            let mut work = length.div_ceil(TILE_TOKENS);
            while work > 0 {
                visit(DocumentTile { start, length, work }, shared() + 4 * THREADS.saturating_sub(work));
                work -= 1;
            }
            row += THREADS;
        }
    }

    #[inline(always)]
    unsafe fn read(args: &AttentionTilesArgs, row: u32) -> u32 {
        load_u32(args.documents.address + 4 * u64::from(row))
    }

    /// A counting sort by work. Tiles of equal work land in any order, which changes no result.
    #[inline(always)]
    pub unsafe fn list_tiles(args: KernelParam<AttentionTilesArgs>) {
        let args = args.read();
        let own_counter = shared() + 4 * thread();
        let warp_totals = shared() + 4 * THREADS;
        store_shared(own_counter, 4, [0; 4]);
        sync_block();
        for_each_tile(&args, |_, counter| _ = atomic_add_one_shared(counter));
        sync_block();

        // Each counter becomes the sum of those before it.
        let count = load_shared_u32(own_counter);
        let sum =
            |first: u32, words: u32| (0..words).fold(0, |sum, word| sum + load_shared_u32(first + 4 * word));
        let before_in_warp = sum(own_counter - 4 * lane(), lane());
        if lane() == 31 {
            store_shared(warp_totals + thread() / 32 * 4, 4, [before_in_warp + count; 4]);
        }
        sync_block();
        let before = sum(warp_totals, thread() / 32) + before_in_warp;
        store_shared(own_counter, 4, [before; 4]);
        sync_block();

        // Only documents that overlap, which no valid column describes, can have more tiles than there is room for.
        for_each_tile(&args, |DocumentTile { start, length, work }, counter| {
            let index = atomic_add_one_shared(counter);
            store_if(
                index < args.tokens(),
                args.tiles.address + 16 * u64::from(index + 1),
                [start, length, work, 0],
            );
        });
        if thread() == THREADS - 1 {
            let (first, end) = args.used_tokens(|row| read(&args, row));
            store(args.tiles.address, 16, [(before + count).min(args.tokens()), first, end, 0]);
        }
    }
}
