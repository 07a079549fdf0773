//! What both protocols share: a block's chunks, and its counters for each peer.

use super::{Exchange, MessageSpan, Route, SLOTS, counter};
use crate::deadline::reached;
use crate::ptx::*;
use core::mem::offset_of;

/// The part of a message that this block moves in one round.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub span: MessageSpan,
    pub start: u64,
    pub bytes: u32,
}

impl Chunk {
    #[inline(always)]
    pub unsafe fn of(mut span: MessageSpan, args: &Exchange, round: u32) -> Self {
        if span.extent != 0 {
            let bytes = |word: u64| u64::from(load_u32(span.extent + 4 * word)) * span.row_bytes;
            let skipped = bytes(0).min(span.bytes);
            span = MessageSpan {
                address: span.address + skipped,
                bytes: bytes(1).min(span.bytes - skipped),
                ..span
            };
        }
        let start =
            (u64::from(round) * u64::from(args.channels.blocks) + u64::from(block())) * span.chunk_bytes;
        Self { span, start, bytes: span.bytes.saturating_sub(start).min(span.chunk_bytes) as u32 }
    }

    /// The same bytes in a slot of a window.
    #[inline(always)]
    pub fn in_slot(self, address: u64) -> Self {
        Self { span: MessageSpan { address, ..MessageSpan::default() }, start: 0, ..self }
    }

    #[inline(always)]
    pub fn has_vectors(&self) -> bool {
        (self.span.address | self.span.row_bytes | u64::from(self.bytes)).is_multiple_of(16)
    }

    #[inline(always)]
    pub unsafe fn at(&self, offset: u32) -> u64 {
        let span = self.span;
        let offset = self.start + u64::from(offset);
        if span.index == 0 {
            return span.address + offset;
        }
        let row = offset / span.row_bytes.max(1);
        let chosen = u64::from(load_u32(span.index + 4 * row));
        span.address + chosen * span.row_bytes + (offset - row * span.row_bytes)
    }
}

/// Whose slots a launch writes.
#[derive(Clone, Copy)]
pub enum Protocol {
    /// Its sender must acquire *consumed* before it writes a slot again.
    Bulk,
    /// Its slots are freed with no fence, so there is nothing to acquire.
    LowLatency,
}

/// One block's view of a launch.
pub struct Channel {
    parameter: KernelParam<Exchange>,
    pub args: Exchange,
    pub window: u64,
}

impl Channel {
    #[inline(always)]
    pub unsafe fn new(parameter: KernelParam<Exchange>) -> Self {
        let this = Self { parameter, args: parameter.read(), window: 0 };
        Self { window: this.route(this.args.me).window, ..this }
    }

    #[inline(always)]
    pub unsafe fn route(&self, member: u32) -> Route {
        self.parameter.element::<Route>(offset_of!(Exchange, routes), member).read()
    }

    /// The other members. Each rank starts with its next neighbour, so that they do not all write to one at once.
    #[inline(always)]
    pub fn others(&self) -> impl Iterator<Item = u32> {
        let me = self.args.me;
        let members = self.args.channels.members;
        (1..members).map(move |distance| crate::fused::order::around(me, distance, members))
    }

    /// Chunks sent to a member in earlier launches. Call it only after [`Self::open`] and a block barrier.
    #[inline(always)]
    pub unsafe fn sent_before(&self, member: u32) -> u32 {
        load_shared_u32(shared() + 8 * member)
    }

    /// Chunks received from a member in earlier launches.
    #[inline(always)]
    pub unsafe fn received_before(&self, member: u32) -> u32 {
        load_shared_u32(shared() + 8 * member + 4)
    }

    /// Loads the counters. Thread `m` keeps those of member `m`.
    #[inline(always)]
    pub unsafe fn open(&self, protocol: Protocol) -> PeerCounters {
        let Exchange { channels, me, deadline, .. } = self.args;
        let peer = Some(thread()).filter(|&member| member < channels.members && member != me);
        let ours = self.window + channels.counters(peer.unwrap_or(me), block());
        let theirs = self.route(peer.unwrap_or(me)).window + channels.counters(me, block());
        let load = || match protocol {
            Protocol::Bulk => load_acquire_pairs(ours),
            Protocol::LowLatency => load_relaxed_pairs(ours),
        };
        // An acquire comes second, so that both loads are in flight at once.
        let (failed, [_, consumed, sent, received]) =
            if peer.is_some() { (deadline.has_expired(), load()) } else { (false, [0; 4]) };
        if peer.is_some() {
            store_shared(shared() + 8 * thread(), 8, [sent, received, 0, 0]);
        }
        PeerCounters { peer, ours, theirs, consumed, sent, received, failed }
    }
}

/// What a block has done that a peer has not been told of.
#[derive(Clone, Copy)]
pub struct Progress {
    /// It has read the peer's last chunk out of its slot.
    pub emptied: bool,
    /// It has written a chunk into the peer's window.
    pub delivered: bool,
}

/// A thread's counters for one peer. In most threads there is no peer, and its methods do nothing.
pub struct PeerCounters {
    peer: Option<u32>,
    pub ours: u64,
    theirs: u64,
    consumed: u32,
    sent: u32,
    pub received: u32,
    failed: bool,
}

impl PeerCounters {
    /// Whether the block sends to this peer in a round, and whether it receives from it.
    #[inline(always)]
    pub unsafe fn traffic(&self, channel: &Channel, round: u32) -> (bool, bool) {
        let any = |span| Chunk::of(span, &channel.args, round).bytes > 0;
        self.peer
            .map_or((false, false), |peer| (any(channel.route(peer).send), any(channel.route(peer).receive)))
    }

    /// If the block `sends`, counts the chunk and waits for a free slot. Says whether the launch may go on.
    #[inline(always)]
    pub unsafe fn reserve(&mut self, channel: &Channel, sends: bool) -> bool {
        self.sent = self.sent.wrapping_add(sends.into());
        let needed = self.sent.wrapping_sub(SLOTS);
        let flag = self.ours + counter::CONSUMED;
        !self.failed
            && (!sends
                || reached(self.consumed, needed)
                || channel.args.deadline.wait_until(thread(), || {
                    self.consumed = load_acquire(flag);
                    reached(self.consumed, needed)
                }))
    }

    /// Tells the peer that the block has `emptied` a slot of its chunks, or has `delivered` a chunk to it. It orders no
    /// memory.
    #[inline(always)]
    pub unsafe fn announce(&self, Progress { emptied, delivered }: Progress) {
        if emptied {
            store_relaxed(self.theirs + counter::CONSUMED, self.received);
        }
        if delivered {
            store_relaxed(self.theirs + counter::READY, self.sent);
        }
    }

    /// [`Self::announce`] after the loads and stores of all the block's threads. The whole block calls it.
    #[inline(always)]
    pub unsafe fn release(&self, progress: Progress) {
        sync_block();
        if progress.emptied || progress.delivered {
            fence_system();
            self.announce(progress);
        }
    }

    /// Stores the counts in the window, for the next launch.
    #[inline(always)]
    pub unsafe fn close(self) {
        if self.peer.is_some() {
            store(self.ours + counter::SENT, 8, [self.sent, self.received, 0, 0]);
        }
    }
}
