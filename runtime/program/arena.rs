//! Packs a program's buffers into one allocation.
//!
//! A temporary takes over another's memory only when all of that one's uses, on both streams, are certain to have
//! finished. So packing adds no waits.

use super::streams::Finished;
use super::{Mat, Program, Routine, StreamOrder, View};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

/// Enough for TMA, and for a buffer not to share a cache line.
const ALIGNMENT: u64 = 256;

/// The offset of each buffer in the allocation.
pub struct Arena {
    offsets: Vec<u64>,
    /// The size of the allocation.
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

        // The temporary that was last placed on each byte. Only that one has to be tracked, because it cannot finish
        // before the earlier ones on the same bytes have.
        let mut owners = Ranges::new();
        // Each stream has its own free list, because the streams know of different ops that they have finished.
        let mut free_for_stream = [(); 2].map(|()| FreeSpace::new(lowest));
        for (buffer, op) in first_uses {
            self.offsets[buffer] = lowest;
            if size(buffer) == 0 {
                continue;
            }
            let free = &mut free_for_stream[routine.ops[op].stream() as usize];
            for dead in free.take_finished(order.finished_before[op], &dead_after) {
                let within = owners.range(self.offsets[dead]..self.offsets[dead] + size(dead));
                within
                    .filter(|(_, (_, owner))| *owner == dead)
                    .for_each(|(&start, &(end, _))| free.add(start..end));
            }
            let start = free.lowest_fit(size(buffer));
            let bytes = start..start + size(buffer);
            for free in &mut free_for_stream {
                remove_range(&mut free.gaps, &bytes);
                free.waiting[0].push(Reverse((dead_after[buffer][0], buffer)));
            }
            remove_range(&mut owners, &bytes);
            owners.insert(start, (bytes.end, buffer));
            self.offsets[buffer] = start;
            self.bytes = self.bytes.max(bytes.end);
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

/// Disjoint ranges, as a map from each one's start to its end and a value.
type Ranges<T> = BTreeMap<u64, (u64, T)>;

fn remove_range<T: Copy>(ranges: &mut Ranges<T>, removed: &Range<u64>) {
    while let Some((&start, &(end, value))) =
        ranges.range(..removed.end).next_back().filter(|(_, (end, _))| *end > removed.start)
    {
        ranges.remove(&start);
        ranges.extend((start < removed.start).then_some((start, (removed.start, value))));
        ranges.extend((end > removed.end).then_some((removed.end, (end, value))));
    }
}

/// The memory that an op of one stream may take.
struct FreeSpace {
    gaps: Ranges<()>,
    /// A queue for each stream of the temporaries that are still in use, ordered by their last use on that stream. A
    /// temporary passes through both queues in turn, and is then free.
    waiting: [BinaryHeap<Reverse<(usize, usize)>>; 2],
}

impl FreeSpace {
    fn new(lowest: u64) -> Self {
        Self { gaps: [(lowest, (u64::MAX, ()))].into(), waiting: Default::default() }
    }

    /// The temporaries that have finished by `now`, and had not at the last call.
    fn take_finished(&mut self, now: Finished, dead_after: &[Finished]) -> Vec<usize> {
        let mut finished = Vec::new();
        for stream in 0..2 {
            while let Some(&Reverse((bound, buffer))) = self.waiting[stream].peek()
                && bound <= now[stream]
            {
                self.waiting[stream].pop();
                match self.waiting.get_mut(stream + 1) {
                    Some(next) => next.push(Reverse((dead_after[buffer][stream + 1], buffer))),
                    None => finished.push(buffer),
                }
            }
        }
        finished
    }

    /// Frees some bytes, and joins them to the gaps on either side.
    fn add(&mut self, bytes: Range<u64>) {
        let end = self.gaps.remove(&bytes.end).map_or(bytes.end, |(end, ())| end);
        let before = self.gaps.range(..bytes.start).next_back().filter(|(_, (end, ()))| *end == bytes.start);
        self.gaps.insert(before.map_or(bytes.start, |(&start, _)| start), (end, ()));
    }

    fn lowest_fit(&self, bytes: u64) -> u64 {
        let gap = self.gaps.iter().find(|&(start, (end, ()))| end - start >= bytes);
        *gap.expect("the last gap has no end").0
    }
}

fn aligned_size(program: &Program, buffer: usize) -> u64 {
    program.buffers[buffer].bytes.next_multiple_of(ALIGNMENT)
}
