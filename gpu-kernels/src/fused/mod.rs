//! A GEMM and the collective next to it, in one kernel: all-gather + linear, linear + reduce-scatter, and for experts
//! dispatch + grouped GEMM and grouped GEMM + combine.
//!
//! Each is the Hopper main loop, with work for the three idle warps of its first warpgroup.
//! Each member of a group owns a window that the others can reach. A call is a *round*, whose
//! number lives on the device. A flag is raised by writing the round's number to it, in the window of the rank
//! that waits for it. No rank writes to any window before all have said that they are done with the round before.
//!
//! Rows either pass through the windows' slots, or are read and written *in place*, where their owner's other kernels
//! have them. That needs memory that the whole group can reach.

#[cfg(target_arch = "nvptx64")]
pub(crate) mod combine;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod dispatch;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod gather;
#[cfg(target_arch = "nvptx64")]
mod in_place;
pub mod order;
pub mod pacer;
#[cfg(target_arch = "nvptx64")]
mod round;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod scatter;
#[cfg(target_arch = "nvptx64")]
mod sending;

use crate::gemm::wgmma::{TensorMap, WgmmaArgs};
use crate::peer::MAX_MEMBERS;
use order::{PATCH, PullOrder, SendOrder};

/// Columns in a tile of the experts' kernels.
pub const EXPERT_TILE_COLS: u32 = 256;

/// The [`FusedArgs::copy_warps`] of a link that can serve every warp.
pub const UNLIMITED: u32 = u32::MAX;

/// The layout of a window. Its methods give the byte offsets of the flags and the slots.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowLayout {
    /// Room for one rank's rows. A gather stages its own in slot 0, and a scatter receives member `m`'s in slot `m`.
    pub slot_bytes: u64,
    /// Flags for each member: one for every [slice](order::Slice) in a gather, one for every [`PATCH`] in a scatter, and one
    /// for each of a rank's experts.
    pub flags: u32,
    /// Ranks in the group.
    pub members: u32,
}

impl WindowLayout {
    /// The number of the last round that this rank finished.
    pub const ROUND: u64 = 0;

    /// A window for up to `rows` rows of `cols` bf16 on each rank.
    pub const fn new(members: u32, rows: u32, cols: u32) -> Self {
        let slot_bytes = (2 * rows as u64 * cols as u64).next_multiple_of(1024);
        Self { slot_bytes, flags: rows.div_ceil(PATCH[0]).saturating_mul(cols.div_ceil(PATCH[1])), members }
    }

    /// The number of the last round that a member finished.
    pub const fn consumed(&self, member: u32) -> u64 {
        128 + 4 * member as u64
    }

    /// Raised by a member when it has pulled all that it needs of this rank's rows in place.
    pub const fn pulled(&self, member: u32) -> u64 {
        256 + 4 * member as u64
    }

    /// Raised by a member when its rows may be written in place.
    pub const fn writable(&self, member: u32) -> u64 {
        384 + 4 * member as u64
    }

    /// Where a member says which rows it has in place: a `u64` with their offset in its memory, and a `u32` with their number.
    pub const fn location(&self, member: u32) -> u64 {
        512 + 16 * member as u64
    }

    /// Raised by a member when some of its rows may be pulled, or when some of its results have been delivered.
    pub const fn ready(&self, member: u32, index: u32) -> u64 {
        1024 + 4 * (member as u64 * self.flags as u64 + index as u64)
    }

    /// Raised by this rank when it has pulled a slice of a member's rows. A dispatch has one for every 64 rows of A instead, and
    /// numbers them all as member 0's.
    pub const fn arrived(&self, member: u32, index: u32) -> u64 {
        self.ready(self.members + member, index)
    }

    /// The start of a slot. `slot(members)` is the size of the whole window.
    pub const fn slot(&self, member: u32) -> u64 {
        self.arrived(self.members, 0).next_multiple_of(1024) + member as u64 * self.slot_bytes
    }

    /// The size of a rank's private counters, which are all 0 between rounds.
    pub const fn counter_bytes(&self) -> u64 {
        self.ready(self.members, 0)
    }
}

/// One rank of the group.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RankRows {
    /// Its window.
    pub window: u64,
    /// Where its rows start among all ranks'.
    pub first_row: u32,
    /// How many it has.
    pub rows: u32,
}

/// The argument of the fused kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FusedArgs {
    /// For a gather, the map of this rank's own rows where the caller has them.
    pub own_map: TensorMap,
    /// The GEMM over all ranks' rows. A gather or a dispatch fills its A, and a scatter or a combine sends its output.
    pub core: WgmmaArgs,
    /// The group.
    pub members: [RankRows; MAX_MEMBERS],
    /// The windows' shape.
    pub plan: WindowLayout,
    /// The address of this rank's dense rows: the input of a gather or a dispatch, or the result of a scatter or a combine.
    pub own: u64,
    /// The address of this rank's private counters.
    pub counters: u64,
    /// This rank's index in the group.
    pub me: u32,
    /// How many warps may move data over the link at once. More than it can serve only queue up inside the GPU,
    /// in front of the GEMM's own loads.
    pub copy_warps: u32,
    /// 0 skips the waits for other ranks. The result is then wrong, and the time shows what they cost.
    pub waits: u32,
    /// 0 skips moving the data. The result is then wrong, and the time shows what the copies cost.
    pub copies: u32,
    /// Where each member's memory starts, if rows are used in place. Otherwise all are 0.
    pub memories: [u64; MAX_MEMBERS],
    /// 0 if nothing reads this rank's own rows from a gather's A, so that they need not be copied there.
    pub keeps_own_rows: u32,
    /// The order in which a gather pulls the other ranks' rows.
    pub pull_order: PullOrder,
    /// The order in which a scatter sends its tiles.
    pub send_order: SendOrder,
}

/// The argument of the experts' kernels, which always use rows in place.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ExpertArgs {
    /// The grouped GEMM and the group. In `members`, only this rank's number of rows is set, since the host does not
    /// know the others'.
    pub fused: FusedArgs,
    /// The address of [`Regroup::all_counts`](crate::routing::regroup::Regroup::all_counts).
    pub all_counts: u64,
    /// The address of [`Regroup::origins`](crate::routing::regroup::Regroup::origins).
    pub origins: u64,
    /// The address of a `u32` with the number of rows of all this rank's experts, padding included.
    pub padded_rows: u64,
}
