//! Rows that other ranks read or write where their owner has them.
//!
//! Each rank lays out its own memory, so in every round the owner tells the others where its rows are. The owner's
//! kernel does not end before the others are done with the rows, because its next kernel may reuse that memory.

use super::round::PULLERS_DONE;
use super::{ExpertArgs, FusedArgs};
use crate::deadline::reached;
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::ptx::*;
use crate::routing::regroup::Origin;
use core::mem::offset_of;

impl KernelParam<FusedArgs> {
    #[inline(always)]
    pub(super) unsafe fn is_in_place(self) -> bool {
        self.read().memories[0] != 0
    }

    #[inline(always)]
    unsafe fn memory(self, member: u32) -> u64 {
        self.element::<u64>(offset_of!(FusedArgs, memories), member).read()
    }

    /// Whether this is the one warp of the kernel that calls [`Self::announce`].
    #[inline(always)]
    pub(super) unsafe fn is_announcer(self, idle_warp: u32) -> bool {
        block() == 0 && idle_warp == 0
    }

    /// Tells every other member where this rank's rows are, and then raises `count` flags from `first_flag` on in its window.
    #[inline(always)]
    pub(super) unsafe fn announce(self, round: u32, first_flag: u64, count: u32) {
        let args = self.read();
        if !self.wait_for_windows(round) {
            return;
        }
        if let Some(peer) = self.peer_of_lane() {
            let offset = args.own.wrapping_sub(self.memory(args.me));
            let location = [offset as u32, (offset >> 32) as u32, self.member(args.me).rows, 0];
            store(self.member(peer).window + args.plan.location(args.me), 16, location);
        }
        sync_warp();
        fence_system();
        for peer in (0..args.plan.members).filter(|&member| member != args.me) {
            for index in (lane()..count).step_by(32) {
                store_relaxed(self.member(peer).window + first_flag + 4 * u64::from(index), round);
            }
        }
        sync_warp();
    }

    /// The address and the number of another member's rows, once this thread has acquired one of the flags that it announced.
    #[inline(always)]
    pub(super) unsafe fn locate(self, peer: u32) -> (u64, u32) {
        let [low, high, rows, _] = load(self.window() + self.read().plan.location(peer), 16);
        (self.memory(peer).wrapping_add(u64::from(high) << 32 | u64::from(low)), rows)
    }

    /// Every idle warp calls it when it has no more to pull. The last one raises this rank's `pulled` flag on the other
    /// members, and waits for theirs.
    #[inline(always)]
    pub(super) unsafe fn end_pulls(self, round: u32) {
        let args = self.read();
        if warp_is_last(args.counters + PULLERS_DONE, 3 * blocks()) {
            let peer = self.peer_of_lane();
            if let Some(peer) = peer.filter(|_| !args.core.gemm.deadline.has_expired()) {
                store_release(self.member(peer).window + args.plan.pulled(args.me), round);
            }
            // A member that needs none of this rank's rows may be a round further already.
            self.wait(lane(), peer.map(|peer| args.plan.pulled(peer)), |flag| reached(flag, round));
        }
    }
}

impl KernelParam<ExpertArgs> {
    #[inline(always)]
    pub(super) unsafe fn fused(self) -> KernelParam<FusedArgs> {
        self.element(offset_of!(ExpertArgs, fused), 0)
    }

    /// The number of experts on each rank.
    #[inline(always)]
    pub(super) unsafe fn held(self) -> u32 {
        self.fused().read().core.gemm.schedule.groups
    }

    /// A unit of the grouped GEMM's own schedule.
    #[inline(always)]
    pub(super) unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        // The counts are an earlier kernel's result.
        griddep_wait();
        self.fused().reload().read().core.gemm.schedule.next(unit, cursor)
    }

    /// The origin of row `first_row + lane` of the grouped GEMM. It is `None` for padding, and in the lanes from `rows`
    /// on.
    #[inline(always)]
    pub(super) unsafe fn origin_of_lane(self, first_row: u32, rows: u32) -> Option<Origin> {
        if lane() >= rows {
            return None;
        }
        let [sender, row, ..] = load(self.read().origins + 8 * u64::from(first_row + lane()), 8);
        Some(Origin::from_words([sender, row]))
            .filter(|origin| origin.member < self.fused().read().plan.members && origin.expert < self.held())
    }

    /// The address of a row in the memory of the member that routed it, or 0 if there is no such row. See
    /// [`KernelParam::locate`] for when it may be called.
    #[inline(always)]
    pub(super) unsafe fn address_of(self, origin: Option<Origin>, row_bytes: u32) -> u64 {
        let fused = self.fused();
        let Some(Origin { member, row, .. }) = origin.filter(|_| fused.read().copies != 0) else { return 0 };
        let (address, rows) = if member == fused.read().me {
            (fused.read().own, fused.member(member).rows)
        } else {
            fused.locate(member)
        };
        if row < rows { address + u64::from(row) * u64::from(row_bytes) } else { 0 }
    }
}
