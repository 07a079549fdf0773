//! Packs a program's buffers into one allocation.
//!
//! A temporary takes over another's memory only when all of that one's uses, on both streams, are certain to have
//! finished. So packing adds no waits.

use super::streams::Progress;
use super::{Mat, Program, StreamOrder, View};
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
    pub fn new(program: &Program, order: &StreamOrder) -> Self {
        let size = |buffer: usize| program.buffers[buffer].bytes.next_multiple_of(ALIGNMENT);
        let mut first_uses = Vec::new();
        let mut dead_after: Vec<Progress> = vec![[0; 2]; program.buffers.len()];
        for (index, op) in program.ops.iter().enumerate() {
            for (View { buffer, .. }, _) in op.accesses() {
                if dead_after[buffer] == [0; 2] && !program.buffers[buffer].persistent {
                    first_uses.push((buffer, index));
                }
                dead_after[buffer][op.stream() as usize] = index + 1;
            }
        }

        let mut arena = Self { offsets: vec![0; program.buffers.len()], bytes: 0 };
        for buffer in (0..program.buffers.len()).filter(|&buffer| program.buffers[buffer].persistent) {
            arena.offsets[buffer] = arena.bytes;
            arena.bytes += size(buffer);
        }
        let floor = arena.bytes;
        // The temporaries placed so far, by their start, less those that a later one covers.
        let mut placed: Vec<(Range<u64>, Progress)> = Vec::new();
        for (buffer, op) in first_uses {
            let now = order.progress[op];
            let mut start = floor;
            for (live, _) in placed.iter().filter(|(_, end)| end[0] > now[0] || end[1] > now[1]) {
                if live.start >= start + size(buffer) {
                    break;
                }
                start = start.max(live.end);
            }
            let bytes = start..start + size(buffer);
            placed.retain(|(old, _)| old.start < bytes.start || old.end > bytes.end);
            arena.offsets[buffer] = start;
            arena.bytes = arena.bytes.max(bytes.end);
            placed.insert(placed.partition_point(|(old, _)| old.start < start), (bytes, dead_after[buffer]));
        }
        arena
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
