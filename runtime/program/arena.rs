//! Packs a program's buffers into one allocation.
//!
//! A temporary takes over another's memory only when all of that one's uses, on both streams, are certain to have
//! finished. So packing adds no waits.

use super::streams::Finished;
use super::{Mat, Program, Routine, StreamOrder, View};
use std::ops::Range;

/// Enough for TMA, and for a buffer not to share a cache line.
const ALIGNMENT: u64 = 256;

/// Where each buffer is.
pub struct Arena {
    offsets: Vec<u64>,
    /// The size of the whole.
    pub bytes: u64,
}

impl Arena {
    /// `orders` has the stream order of each routine. Routines never run together, so their temporaries overlap.
    pub fn new(program: &Program, orders: &[StreamOrder]) -> Self {
        let mut arena = Self { offsets: vec![0; program.buffers.len()], bytes: 0 };
        for buffer in (0..program.buffers.len()).filter(|&buffer| program.buffers[buffer].persistent) {
            arena.offsets[buffer] = arena.bytes;
            arena.bytes += aligned_size(program, buffer);
        }
        let persistent_bytes = arena.bytes;
        for (routine, order) in program.routines.iter().zip(orders) {
            arena.place_temporaries(program, routine, order, persistent_bytes);
        }
        arena
    }

    /// Places one routine's temporaries from the offset `lowest` on.
    fn place_temporaries(&mut self, program: &Program, routine: &Routine, order: &StreamOrder, lowest: u64) {
        let size = |buffer| aligned_size(program, buffer);
        let mut first_uses = Vec::new();
        let mut dead_after: Vec<Finished> = vec![[0; 2]; program.buffers.len()];
        for (index, op) in routine.ops.iter().enumerate() {
            for (View { buffer, .. }, _) in op.accesses() {
                if dead_after[buffer] == [0; 2] && !program.buffers[buffer].persistent {
                    first_uses.push((buffer, index));
                }
                dead_after[buffer][op.stream() as usize] = index + 1;
            }
        }

        // The temporaries placed so far, by their start, less those that a later one covers.
        let mut placed: Vec<(Range<u64>, Finished)> = Vec::new();
        for (buffer, op) in first_uses {
            let now = order.finished_before[op];
            let mut start = lowest;
            for (live, _) in placed.iter().filter(|(_, end)| end[0] > now[0] || end[1] > now[1]) {
                if live.start >= start + size(buffer) {
                    break;
                }
                start = start.max(live.end);
            }
            let bytes = start..start + size(buffer);
            placed.retain(|(old, _)| old.start < bytes.start || old.end > bytes.end);
            self.offsets[buffer] = start;
            self.bytes = self.bytes.max(bytes.end);
            placed.insert(placed.partition_point(|(old, _)| old.start < start), (bytes, dead_after[buffer]));
        }
    }

    /// Where a buffer starts.
    pub fn offset(&self, buffer: usize) -> u64 {
        self.offsets[buffer]
    }

    /// A view's matrix, in an arena that starts at `base`.
    pub fn resolve(&self, base: u64, view: View) -> Mat {
        Mat { address: base + self.offsets[view.buffer] + view.mat.address, ..view.mat }
    }
}

fn aligned_size(program: &Program, buffer: usize) -> u64 {
    program.buffers[buffer].bytes.next_multiple_of(ALIGNMENT)
}
