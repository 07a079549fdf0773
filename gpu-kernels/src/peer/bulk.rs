//! The protocol for messages of any size, and its two kernels: one copies what arrives, and one sums it.

use super::channel::{Channel, Chunk, Progress, Protocol};
use super::{Exchange, THREADS, counter};
use crate::deadline::reached;
use crate::element::{Bf16, F16, F32, Scalar, add};
use crate::matrix::DType;
use crate::ptx::*;

/// Calls `batch` with this thread's offsets of `unit`-sized pieces, `DEPTH` in flight at a time, `None` past `bytes`.
#[inline(always)]
fn in_batches<const DEPTH: usize>(bytes: u32, unit: usize, batch: impl Fn([Option<u32>; DEPTH])) {
    let step = THREADS * unit as u32;
    let mut first = thread() * unit as u32;
    while first < bytes {
        batch(core::array::from_fn(|turn| Some(first + turn as u32 * step).filter(|&offset| offset < bytes)));
        first += DEPTH as u32 * step;
    }
}

#[inline(always)]
unsafe fn copy_in_units<const UNIT: usize, const DEPTH: usize>(from: Chunk, to: Chunk) {
    in_batches::<DEPTH>(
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
        copy_in_units::<16, 8>(from, to)
    } else {
        copy_in_units::<2, 4>(from, to)
    }
}

impl Channel {
    /// Where this round's chunk from a member arrives.
    #[inline(always)]
    unsafe fn inbox(&self, member: u32, round: u32) -> u64 {
        self.window
            + self.args.channels.slot(member, block(), self.received_before(member).wrapping_add(round))
    }

    /// Runs the protocol, with `receive` to empty the inboxes.
    ///
    /// A round has one fence. It releases this round's chunks, and also the slots that the previous round emptied. A
    /// sender uses its second slot meanwhile, so it waits for a slot only if its receiver is a whole round behind.
    #[inline(always)]
    unsafe fn run(parameter: KernelParam<Exchange>, receive: impl Fn(&Self, u32)) {
        let this = Self::new(parameter);
        let Exchange { channels, me, deadline, .. } = this.args;
        let mut counters = this.open(Protocol::Bulk);
        // An earlier launch may have left a slot for this one to release.
        let (mut sends, mut emptied) = counters.traffic(&this, 0);
        emptied |= sends;
        for round in 0..this.args.rounds {
            let receives;
            (sends, receives) = counters.traffic(&this, round);
            let keeps = || Chunk::of(this.route(me).send, &this.args, round).bytes > 0;
            if this.args.routed != 0 && !sync_block_any(sends || receives || keeps()) {
                break;
            }
            if sync_block_any(!counters.reserve(&this, sends)) {
                return;
            }
            for member in this.others() {
                let route = this.route(member);
                let count = this.sent_before(member).wrapping_add(round);
                let chunk = Chunk::of(route.send, &this.args, round);
                copy(chunk, chunk.in_slot(route.window + channels.slot(me, block(), count)));
            }
            counters.release(Progress { emptied, delivered: sends });
            counters.received = counters.received.wrapping_add(receives.into());
            let arrived = || reached(load_acquire(counters.ours + counter::READY), counters.received);
            if sync_block_any(receives && !deadline.wait_until(thread(), arrived)) {
                return;
            }
            receive(&this, round);
            emptied = receives;
        }
        // Peers that exchange chunks keep in step, so the next launch is soon enough, and this one saves a fence.
        counters.release(Progress { emptied: emptied && !sends, delivered: false });
        counters.close();
    }

    /// Adds every member's chunk in rank order, in f32.
    #[inline(always)]
    unsafe fn sum_in_units<T: Scalar, const N: usize, const DEPTH: usize>(
        &self,
        round: u32,
        own: u64,
        out: u64,
        bytes: u32,
    ) {
        in_batches::<DEPTH>(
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
    unsafe fn sum<T: Scalar, const N: usize, const DEPTH: usize>(&self, round: u32) {
        let route = self.route(self.args.me);
        let own = Chunk::of(route.send, &self.args, round);
        let out = Chunk::of(route.receive, &self.args, round);
        let from = own.span.address + own.start;
        let to = out.span.address + out.start;
        if own.has_vectors() && out.has_vectors() {
            self.sum_in_units::<T, N, DEPTH>(round, from, to, out.bytes);
        } else {
            self.sum_in_units::<T, 1, 4>(round, from, to, out.bytes);
        }
    }
}

#[inline(always)]
pub unsafe fn peer_copy(args: KernelParam<Exchange>) {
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
pub unsafe fn peer_sum(args: KernelParam<Exchange>) {
    Channel::run(
        args,
        #[inline(always)]
        |channel, round| match channel.args.dtype {
            DType::Bf16 => channel.sum::<Bf16, 8, 4>(round),
            DType::F16 => channel.sum::<F16, 8, 4>(round),
            DType::F32 | DType::U32 | DType::Fp8 => channel.sum::<F32, 4, 8>(round),
        },
    );
}
