//! The low-latency protocol, for messages of at most one vector a thread.
//!
//! Every word travels in 8 bytes beside the count of its message. The receiver polls the data itself, so there is
//! no fence and no flag to wait for, at the price of twice the bytes. Freeing a slot needs no fence either: a thread
//! goes on only once it holds words with the right count, and no later write can change what it holds.

use super::Exchange;
use super::channel::{Channel, Chunk, Progress, Protocol};
use crate::element::{Bf16, F16, F32, Scalar, add};
use crate::matrix::DType;
use crate::ptx::*;

/// This thread's 16 bytes of a chunk, with zeros past its end.
#[inline(always)]
unsafe fn read(chunk: Chunk) -> Raw {
    if chunk.has_vectors() {
        return load(chunk.at(16 * thread()), 16);
    }
    let mut vector = 0u128;
    for half in 0..opaque((chunk.bytes - 16 * thread()).min(16) / 2) {
        vector |= u128::from(load(chunk.at(16 * thread() + 2 * half), 2)[0]) << (16 * half);
    }
    core::mem::transmute(vector)
}

#[inline(always)]
unsafe fn write(chunk: Chunk, vector: Raw) {
    if chunk.has_vectors() {
        return store(chunk.at(16 * thread()), 16, vector);
    }
    for half in 0..opaque((chunk.bytes - 16 * thread()).min(16) / 2) {
        let bits = core::mem::transmute::<Raw, u128>(vector) >> (16 * half);
        store(chunk.at(16 * thread() + 2 * half), 2, [bits as u32; 4]);
    }
}

impl Channel {
    /// This block's chunk of a message, or `None` if the chunk ends before this thread's vector.
    #[inline(always)]
    unsafe fn own_chunk(&self, span: super::MessageSpan) -> Option<Chunk> {
        Some(Chunk::of(span, &self.args, 0)).filter(|chunk| 16 * thread() < chunk.bytes)
    }

    /// The two places of this thread's vector in a window, for a block's `count`th chunk from a peer.
    #[inline(always)]
    fn quick_places(&self, window: u64, peer: u32, count: u32) -> [u64; 2] {
        let first = window + self.args.channels.quick_slot(peer, block(), count) + u64::from(16 * thread());
        [first, first + super::QUICK_CHUNK_BYTES]
    }

    /// Waits for this thread's vector of a member's message. After a timeout the result is undefined.
    #[inline(always)]
    unsafe fn take(&self, member: u32) -> Raw {
        let count = self.received_before(member).wrapping_add(1);
        let places = self.quick_places(self.window, member, count);
        let mut pairs = [[0; 4]; 2];
        self.args.deadline.wait_until(member, || {
            pairs = places.map(|place| load_relaxed_pairs(place));
            pairs.iter().all(|pair| pair[1] == count && pair[3] == count)
        });
        [pairs[0][0], pairs[0][2], pairs[1][0], pairs[1][2]]
    }

    #[inline(always)]
    unsafe fn sum_quickly<T: Scalar, const N: usize>(&self, own: Raw) -> Raw {
        let term = |member| T::widen::<N>(if member == self.args.me { own } else { self.take(member) });
        T::narrow((0..self.args.channels.members).fold([0.0; N], |sums, member| add(sums, term(member))))
    }
}

#[inline(always)]
pub unsafe fn peer_quick(parameter: KernelParam<Exchange>) {
    let channel = Channel::new(parameter);
    let Exchange { me, channels, sums, dtype, .. } = channel.args;
    let own = channel.own_chunk(channel.route(me).send).map_or([0; 4], |chunk| read(chunk));
    let mut counters = channel.open(Protocol::LowLatency);
    let (sends, receives) = counters.traffic(&channel, 0);
    if sync_block_any(!counters.reserve(&channel, sends)) {
        return;
    }

    for member in channel.others() {
        let route = channel.route(member);
        if let Some(chunk) = channel.own_chunk(route.send) {
            // In an all-reduce or an all-gather everyone gets the same.
            let [a, b, c, d] = if route.send == channel.route(me).send { own } else { read(chunk) };
            let count = channel.sent_before(member).wrapping_add(1);
            let [first, second] = channel.quick_places(route.window, me, count);
            store_relaxed_pairs(first, [a, count, b, count]);
            store_relaxed_pairs(second, [c, count, d, count]);
        }
    }

    if sums == 0 {
        for member in 0..channels.members {
            if let Some(chunk) = channel.own_chunk(channel.route(member).receive) {
                write(chunk, if member == me { own } else { channel.take(member) });
            }
        }
    } else if let Some(chunk) = channel.own_chunk(channel.route(me).receive) {
        let sum = match dtype {
            DType::Bf16 => channel.sum_quickly::<Bf16, 8>(own),
            DType::F16 => channel.sum_quickly::<F16, 8>(own),
            DType::F32 | DType::U32 | DType::Fp8 => channel.sum_quickly::<F32, 4>(own),
        };
        write(chunk, sum);
    }
    sync_block();
    counters.received = counters.received.wrapping_add(receives.into());
    // This protocol never waits on the *ready* counter. The bulk protocol does, with a comparison that wraps, so the
    // counter must not fall 2^31 behind the count of chunks.
    counters.announce(Progress { emptied: receives, delivered: sends });
    counters.close();
}
