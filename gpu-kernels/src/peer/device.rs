//! The two kernels: messages that are copied to their places, and messages that are summed.

use super::{Exchange, Route, SLOTS, Span, THREADS, counter};
use crate::element::{Bf16, Element, F16, F32, add};
use crate::matrix::DType;
use crate::ptx::*;
use crate::watch::reached;
use core::mem::offset_of;

/// Vectors that a thread has in flight.
const DEPTH: usize = 4;

/// The part of a message that this block moves in one round.
#[derive(Clone, Copy)]
struct Chunk {
    span: Span,
    start: u64,
    bytes: u32,
}

impl Chunk {
    #[inline(always)]
    fn of(span: Span, args: &Exchange, round: u32) -> Self {
        let start =
            (u64::from(round) * u64::from(args.channels.blocks) + u64::from(block())) * span.chunk_bytes;
        Self { span, start, bytes: span.bytes.saturating_sub(start).min(span.chunk_bytes) as u32 }
    }

    /// The same bytes in a slot of a window.
    #[inline(always)]
    fn in_slot(self, address: u64) -> Self {
        Self { span: Span { address, ..Span::default() }, start: 0, ..self }
    }

    #[inline(always)]
    fn has_vectors(&self) -> bool {
        (self.span.address | self.span.row_bytes | u64::from(self.bytes)).is_multiple_of(16)
    }

    #[inline(always)]
    unsafe fn at(&self, offset: u32) -> u64 {
        let (span, offset) = (self.span, self.start + u64::from(offset));
        if span.index == 0 {
            return span.address + offset;
        }
        let row = offset / span.row_bytes.max(1);
        let chosen = u64::from(load_u32(span.index + 4 * row));
        span.address + chosen * span.row_bytes + (offset - row * span.row_bytes)
    }
}

/// Calls `batch` with this thread's offsets of `unit`-sized pieces, `None` past `bytes`.
#[inline(always)]
fn in_batches(bytes: u32, unit: usize, batch: impl Fn([Option<u32>; DEPTH])) {
    let step = THREADS * unit as u32;
    let mut first = thread() * unit as u32;
    while first < bytes {
        batch(core::array::from_fn(|turn| Some(first + turn as u32 * step).filter(|&offset| offset < bytes)));
        first += DEPTH as u32 * step;
    }
}

#[inline(always)]
unsafe fn copy_in_units<const UNIT: usize>(from: Chunk, to: Chunk) {
    in_batches(
        from.bytes,
        UNIT,
        #[inline(always)]
        |offsets| {
            let mut fetched = [[0; 4]; DEPTH];
            for turn in 0..DEPTH {
                if let Some(offset) = offsets[turn] {
                    fetched[turn] = load(from.at(offset), UNIT);
                }
            }
            for turn in 0..DEPTH {
                if let Some(offset) = offsets[turn] {
                    store(to.at(offset), UNIT, fetched[turn]);
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn copy(from: Chunk, to: Chunk) {
    if from.has_vectors() && to.has_vectors() {
        copy_in_units::<16>(from, to)
    } else {
        copy_in_units::<2>(from, to)
    }
}

/// One block's view of a launch.
struct Channel {
    parameter: Parameter<Exchange>,
    args: Exchange,
    window: u64,
}

impl Channel {
    #[inline(always)]
    unsafe fn route(&self, member: u32) -> Route {
        self.parameter.element::<Route>(offset_of!(Exchange, routes), member).read()
    }

    /// Where this round's chunk for a member goes, in that member's window.
    #[inline(always)]
    unsafe fn outbox(&self, member: u32, round: u32) -> u64 {
        let count = load_shared_u32(shared() + 8 * member).wrapping_add(round);
        self.route(member).window + self.args.channels.slot(self.args.me, block(), count)
    }

    /// Where this round's chunk from a member arrives.
    #[inline(always)]
    unsafe fn inbox(&self, member: u32, round: u32) -> u64 {
        let count = load_shared_u32(shared() + 8 * member + 4).wrapping_add(round);
        self.window + self.args.channels.slot(member, block(), count)
    }

    /// Runs the protocol, with `receive` to empty the inboxes. Thread `m` minds the counters of member `m`.
    #[inline(always)]
    unsafe fn run(parameter: Parameter<Exchange>, receive: impl Fn(&Self, u32)) {
        let mut this = Self { parameter, args: parameter.read(), window: 0 };
        this.window = this.route(this.args.me).window;
        let Exchange { channels, me, watch, .. } = this.args;
        let minds = thread() < channels.members && thread() != me;
        let peer = if minds { thread() } else { me };
        let ours = this.window + channels.counters(peer, block());
        let theirs = this.route(peer).window + channels.counters(me, block());

        let (mut sent, mut received, mut failed) = (0, 0, false);
        if minds {
            [sent, received, _, _] = load(ours + counter::SENT, 8);
            store_shared(shared() + 8 * peer, 8, [sent, received, 0, 0]);
            failed = watch.has_expired();
        }
        for round in 0..this.args.rounds {
            let sends = minds && Chunk::of(this.route(peer).send, &this.args, round).bytes > 0;
            let receives = minds && Chunk::of(this.route(peer).receive, &this.args, round).bytes > 0;
            if sends && !failed {
                sent = sent.wrapping_add(1);
                failed =
                    !watch.until(peer, || reached(peek(ours + counter::CONSUMED), sent.wrapping_sub(SLOTS)));
            }
            if sync_block_any(failed) {
                return;
            }

            // Each rank starts with its next neighbour, so that they do not all write to one member at once.
            for distance in 1..channels.members {
                let member = if me + distance < channels.members {
                    me + distance
                } else {
                    me + distance - channels.members
                };
                let chunk = Chunk::of(this.route(member).send, &this.args, round);
                copy(chunk, chunk.in_slot(this.outbox(member, round)));
            }
            sync_block();
            if sends {
                release(theirs + counter::READY, sent);
            }
            if receives {
                received = received.wrapping_add(1);
                failed = !watch.until(peer, || reached(acquire(ours + counter::READY), received));
            }
            if sync_block_any(failed) {
                return;
            }

            receive(&this, round);
            // Every load from the slot has returned by this barrier, so the counter needs no fence.
            sync_block();
            if receives {
                post(theirs + counter::CONSUMED, received);
            }
        }
        if minds {
            store(ours + counter::SENT, 8, [sent, received, 0, 0]);
        }
    }

    /// Adds every member's chunk in rank order, in f32.
    #[inline(always)]
    unsafe fn sum_in_units<T: Element, const N: usize>(&self, round: u32, own: u64, out: u64, bytes: u32) {
        in_batches(
            bytes,
            N * T::BYTES,
            #[inline(always)]
            |offsets| {
                let mut sums = [[0.0; N]; DEPTH];
                for member in 0..self.args.channels.members {
                    let from = if member == self.args.me { own } else { self.inbox(member, round) };
                    let mut fetched = [[0; 4]; DEPTH];
                    for turn in 0..DEPTH {
                        if let Some(offset) = offsets[turn] {
                            fetched[turn] = load(from + u64::from(offset), N * T::BYTES);
                        }
                    }
                    sums = core::array::from_fn(|turn| add(sums[turn], T::widen(fetched[turn])));
                }
                for turn in 0..DEPTH {
                    if let Some(offset) = offsets[turn] {
                        store(out + u64::from(offset), N * T::BYTES, T::narrow(sums[turn]));
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn sum<T: Element, const N: usize>(&self, round: u32) {
        let route = self.route(self.args.me);
        let (own, out) =
            (Chunk::of(route.send, &self.args, round), Chunk::of(route.receive, &self.args, round));
        let (from, to) = (own.span.address + own.start, out.span.address + out.start);
        if own.has_vectors() && out.has_vectors() {
            self.sum_in_units::<T, N>(round, from, to, out.bytes);
        } else {
            self.sum_in_units::<T, 1>(round, from, to, out.bytes);
        }
    }
}

#[inline(always)]
pub unsafe fn peer_copy(args: Parameter<Exchange>) {
    Channel::run(
        args,
        #[inline(always)]
        |channel, round| {
            for member in 0..channel.args.channels.members {
                let route = channel.route(member);
                let to = Chunk::of(route.receive, &channel.args, round);
                let from = if member == channel.args.me {
                    Chunk::of(route.send, &channel.args, round)
                } else {
                    to.in_slot(channel.inbox(member, round))
                };
                copy(from, to);
            }
        },
    );
}

#[inline(always)]
pub unsafe fn peer_sum(args: Parameter<Exchange>) {
    Channel::run(
        args,
        #[inline(always)]
        |channel, round| match channel.args.dtype {
            DType::Bf16 => channel.sum::<Bf16, 8>(round),
            DType::F16 => channel.sum::<F16, 8>(round),
            _ => channel.sum::<F32, 4>(round),
        },
    );
}
