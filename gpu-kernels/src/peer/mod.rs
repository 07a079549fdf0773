//! Collectives over peer memory.
//!
//! Each member of a group owns a window that the others can write. For every sender and every block, a window
//! holds a ring of [`SLOTS`] slots and four counters. A message is cut into chunks, which are dealt to the
//! blocks in turn. A block talks only to the blocks of its own index:
//!
//! 1. It waits until the receiver has *consumed* enough chunks to free a slot.
//! 2. It writes the chunk into the receiver's window and raises the receiver's *ready* counter.
//! 3. It waits for its own chunks, copies or sums them out, and raises each sender's *consumed* counter. Where it has also
//!    sent to that peer, this may wait until the next chunk passes between the two.
//!
//! The counters only grow and live on the device, so a launch can be replayed from a graph, and a window of fixed size
//! carries a message of any size. Small messages take a low-latency protocol like NCCL's LL, with slots of its own. The
//! names here call it *quick*.

use crate::deadline::Deadline;
use crate::matrix::DType;

#[cfg(target_arch = "nvptx64")]
pub(crate) mod bulk;
#[cfg(target_arch = "nvptx64")]
mod channel;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod low_latency;

/// The largest group.
pub const MAX_MEMBERS: usize = 16;
/// Threads in a block.
pub const THREADS: u32 = 512;
/// Chunks that a block may be ahead of its receiver.
pub const SLOTS: u32 = 2;
/// The largest chunk.
pub const SLOT_BYTES: u64 = 64 << 10;
/// The smallest chunk, one vector for each thread. It is the only size that the low-latency protocol has.
pub const QUICK_CHUNK_BYTES: u64 = THREADS as u64 * 16;
/// Shared memory: the counts sent and received for each member.
pub const SHARED_BYTES: u32 = MAX_MEMBERS as u32 * 8;

/// The counters of one block for one peer, as byte offsets.
pub mod counter {
    /// Chunks that the peer has delivered to this rank.
    pub const READY: u64 = 0;
    /// Chunks from this rank that the peer is done with.
    pub const CONSUMED: u64 = 4;
    /// Chunks that this rank sent in earlier launches.
    pub const SENT: u64 = 8;
    /// Chunks that this rank received in earlier launches.
    pub const RECEIVED: u64 = 12;
}

/// The shape of a group's windows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Channels {
    /// Ranks in the group.
    pub members: u32,
    /// The most blocks in a launch.
    pub blocks: u32,
}

impl Channels {
    /// The offset of a block's counters for a peer.
    pub const fn counters(&self, peer: u32, block: u32) -> u64 {
        (peer * self.blocks + block) as u64 * 32
    }

    /// Bytes of counters at the start of a window. All counters of all members must start at the same value.
    pub const fn counter_bytes(&self) -> u64 {
        self.counters(self.members, 0).next_multiple_of(1024)
    }

    /// The offset of the slot for a block's `count`th chunk from a peer.
    pub const fn slot(&self, peer: u32, block: u32, count: u32) -> u64 {
        self.counter_bytes() + ((peer * self.blocks + block) * SLOTS + count % SLOTS) as u64 * SLOT_BYTES
    }

    /// [`Self::slot`] for the low-latency protocol, whose slots are twice a chunk's size.
    pub const fn quick_slot(&self, peer: u32, block: u32, count: u32) -> u64 {
        let index = (peer * self.blocks + block) * SLOTS + count % SLOTS;
        self.slot(self.members, 0, 0) + index as u64 * 2 * QUICK_CHUNK_BYTES
    }

    /// The size of a window.
    pub const fn bytes(&self) -> u64 {
        self.quick_slot(self.members, 0, 0)
    }

    /// Whether a message is small enough for the low-latency protocol.
    pub const fn is_quick(&self, message: u64) -> bool {
        message <= self.blocks as u64 * QUICK_CHUNK_BYTES
    }

    /// The chunk size for a message: small enough to keep all blocks busy, and a vector a thread at least.
    pub fn chunk_bytes(&self, message: u64) -> u64 {
        message.div_ceil(self.blocks.into()).next_multiple_of(QUICK_CHUNK_BYTES).min(SLOT_BYTES)
    }
}

/// One side of a message: dense bytes, or rows chosen by an index.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageSpan {
    /// The message, or the dense matrix that the index refers to.
    pub address: u64,
    /// The message's size.
    pub bytes: u64,
    /// [`Channels::chunk_bytes`] of that size.
    pub chunk_bytes: u64,
    /// The address of a `u32` for each of the message's rows, or 0.
    pub index: u64,
    /// The size of a row, where there is an index or an extent.
    pub row_bytes: u64,
    /// The address of two `u32`, or 0. They narrow the message to a first row and a number of rows.
    pub extent: u64,
}

/// What one launch exchanges with one member.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// The member's window.
    pub window: u64,
    /// What it gets from this rank.
    pub send: MessageSpan,
    /// Where its message goes. In a sum this is the same for all members.
    pub receive: MessageSpan,
}

/// The argument of the peer kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    /// One for each member, this rank included.
    pub routes: [Route; MAX_MEMBERS],
    /// The windows' shape.
    pub channels: Channels,
    /// This rank's place in the group.
    pub me: u32,
    /// The most chunks that a block has of any one message.
    pub rounds: u32,
    /// 1 if messages have extents, so that the last rounds may be empty.
    pub routed: u32,
    /// 1 if the messages that arrive are added up.
    pub sums: u32,
    /// The element type in which they are added.
    pub dtype: DType,
    /// Bounds each wait.
    pub deadline: Deadline,
}
