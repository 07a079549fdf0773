//! How the producer and the consumers hand each other buffers and work.

use super::WithMaps;
use crate::attention::AttentionArgs;
use crate::attention::tiles::DocumentTile;
use crate::deadline::{Deadline, NO_PEER};
use crate::gemm::wgmma::{CONSUMER_WARPS, TensorMap};
use crate::ptx::*;
use crate::sections::in_sections;

/// The barriers of a ring of `STAGES` buffers. The ring's `turn`th use, counted from 0, is of stage `turn % STAGES`.
#[derive(Clone, Copy)]
pub struct StageRing {
    /// Where its barriers are in shared memory.
    pub offset: u32,
    pub stages: u32,
}

impl StageRing {
    /// For each stage: two barriers, and four words that travel with it.
    const STAGE_BYTES: u32 = 32;

    /// A ring whose barriers follow this one's.
    pub const fn next(self, stages: u32) -> Self {
        Self { offset: self.end(), stages }
    }

    pub const fn end(self) -> u32 {
        self.offset + self.stages * Self::STAGE_BYTES
    }

    #[inline(always)]
    pub fn stage(self, turn: u32) -> u32 {
        turn % self.stages
    }

    #[inline(always)]
    fn control(self, turn: u32) -> u32 {
        shared() + self.offset + self.stage(turn) * Self::STAGE_BYTES
    }

    /// Completes when a turn's loads have landed.
    #[inline(always)]
    pub fn full(self, turn: u32) -> MBarrier {
        MBarrier(self.control(turn))
    }

    #[inline(always)]
    fn empty(self, turn: u32) -> MBarrier {
        MBarrier(self.control(turn) + 8)
    }

    /// Every thread of the block calls it, and then [`sync_block`]. A stage is full after this many `arrivals`.
    #[inline(always)]
    pub unsafe fn init(self, arrivals: u32) {
        if thread() < self.stages {
            self.full(thread()).init(arrivals);
            self.empty(thread()).init(CONSUMER_WARPS);
        }
    }

    /// A consumer's wait. After a timeout the buffer holds rubbish.
    #[inline(always)]
    pub unsafe fn wait_until_full(self, turn: u32, deadline: &Deadline) -> bool {
        deadline.wait_until(NO_PEER, || self.full(turn).try_wait(turn / self.stages % 2))
    }

    /// The producer's wait. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn wait_until_empty(self, turn: u32, deadline: &Deadline) -> bool {
        !warp_any(!deadline.wait_until(NO_PEER, || self.empty(turn).try_wait((turn / self.stages % 2) ^ 1)))
    }

    /// A consumer warp is done with a turn's buffer.
    #[inline(always)]
    pub unsafe fn release(self, turn: u32) {
        self.empty(turn).arrive_if(lane() == 0);
    }

    /// One lane of the producer calls it, before it arrives at the full barrier.
    #[inline(always)]
    pub unsafe fn send(self, turn: u32, work: BlockWork) {
        store_shared(
            self.control(turn) + 16,
            16,
            [work.steps, work.head, work.first_token, work.tokens_left],
        );
    }

    /// Reads again the `tokens_left` of a turn that has not been released, which spares a register.
    #[inline(always)]
    pub unsafe fn tokens_left(self, turn: u32) -> u32 {
        load_shared_u32(self.control(turn) + 28)
    }

    /// Waits for a turn's buffer and reads its work, which has no steps after a timeout. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn receive(self, turn: u32, deadline: &Deadline) -> BlockWork {
        let arrived = self.wait_until_full(turn, deadline);
        let [steps, head, first_token, tokens_left] =
            load_shared(self.control(turn) + 16).map(|word| broadcast(word));
        BlockWork { steps: if warp_any(!arrived) { 0 } else { steps }, head, first_token, tokens_left }
    }
}

/// What the consumers need to know of a tile.
#[derive(Clone, Copy, Default)]
pub struct BlockWork {
    /// Steps of the main loop for each query head, or 0 after the last tile.
    pub steps: u32,
    /// A query head in the forward pass, and a KV head in the backward pass.
    pub head: u32,
    /// The tile's first token among all.
    pub first_token: u32,
    /// Tokens from there to the document's end.
    pub tokens_left: u32,
}

/// Takes the next tile and head from the grid's counter. The whole warp calls it.
#[inline(always)]
pub unsafe fn claim(args: &AttentionArgs, heads: u32, section: u32) -> Option<(DocumentTile, u32)> {
    let tiles = args.tile_count();
    // Every block claims once past the end, and the last such claim resets the counter.
    let index = broadcast(if lane() == 0 { atomic_inc(args.counter, tiles * heads + blocks()) } else { 0 });
    if warp_any(index >= tiles * heads) {
        return None;
    }
    let (tile, head) = in_sections(index, tiles, heads, section);
    let DocumentTile { start, length, work } = args.tile(tile);
    let [start, length, work, head] = [start, length, work, head].map(|word| broadcast(word));
    Some((DocumentTile { start, length, work }, head))
}

/// The tensors that [`WithMaps`] has maps of.
#[derive(Clone, Copy)]
pub enum Tensor {
    Q,
    K,
    V,
    DOut,
}

impl<A> KernelParam<WithMaps<A>> {
    #[inline(always)]
    pub(super) unsafe fn args(self) -> A {
        self.element::<A>(core::mem::offset_of!(WithMaps<A>, args), 0).read()
    }

    #[inline(always)]
    pub(super) unsafe fn tensor_map(self, tensor: Tensor) -> u64 {
        self.element::<TensorMap>(0, tensor as u32).generic()
    }
}
