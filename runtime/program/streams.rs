//! A rank's two streams, and the waits between them that follow from what ops read and write.
//! The ops that wait for a peer also form one chain, whichever stream they are on, so at most one is in flight.

use super::{Access, Program, Routine, Work};
use std::ops::Range;

/// A queue of ops that run in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    Compute,
    /// Collectives that may run beside kernels.
    Communication,
}

/// For each stream, a bound: all its ops with a lower index have finished.
pub type Finished = [usize; 2];

/// The order among a routine's ops.
pub struct StreamOrder {
    /// For each op, the op of the other stream that it must wait for, unless an earlier wait covers it.
    pub waits: Vec<Option<usize>>,
    /// For each op, what is certain to have finished when it starts.
    pub finished_before: Vec<Finished>,
    /// For each op, whether it is a kernel that a collective may be running beside.
    pub overlapped: Vec<bool>,
}

struct BufferUse {
    op: usize,
    bytes: Range<u64>,
    access: Access,
}

impl StreamOrder {
    /// The stream order of each of a program's routines.
    pub fn of_each(program: &Program) -> Vec<Self> {
        program.routines.iter().map(|routine| Self::new(program, routine)).collect()
    }

    pub fn new(program: &Program, routine: &Routine) -> Self {
        let mut uses: Vec<[Vec<BufferUse>; 2]> = program.buffers.iter().map(|_| Default::default()).collect();
        let mut waits = Vec::new();
        let mut finished_before = Vec::new();
        let mut known = [[0; 2]; 2];
        let mut last_in_chain = None;
        for (index, op) in routine.ops.iter().enumerate() {
            let stream = op.stream() as usize;
            let other = 1 - op.stream() as usize;
            let before = if matches!(op.work, Work::Kernel(_)) { None } else { last_in_chain.replace(index) };
            let mut wait = before.filter(|&before| {
                routine.ops[before].stream() != op.stream() && before >= known[stream][other]
            });
            for (view, access) in op.accesses() {
                let history = &mut uses[view.buffer];
                // A temporary's first use takes over all its memory, which may have been another's until then.
                let first = !program.buffers[view.buffer].persistent && history.iter().all(Vec::is_empty);
                let this_use = if first {
                    BufferUse { op: index, bytes: 0..u64::MAX, access: Access::Write }
                } else {
                    BufferUse {
                        op: index,
                        bytes: view.mat.address..view.mat.address + view.mat.extent(),
                        access,
                    }
                };
                let unsettled =
                    history[other].iter().rev().take_while(|earlier| earlier.op >= known[stream][other]);
                wait = wait.max(
                    unsettled.filter(|earlier| earlier.conflicts(&this_use)).map(|earlier| earlier.op).next(),
                );
                history[stream].push(this_use);
            }
            if let Some(waited) = wait {
                known[stream][other] = waited + 1;
            }
            waits.push(wait);
            finished_before.push(known[stream]);
            known[stream][stream] = index + 1;
        }

        let collectives: Vec<usize> =
            (0..waits.len()).filter(|&op| routine.ops[op].stream() == StreamKind::Communication).collect();
        let overlapped = |op: usize| {
            let finished =
                collectives.partition_point(|&c| c < finished_before[op][StreamKind::Communication as usize]);
            let independent = |&next: &usize| finished_before[next][StreamKind::Compute as usize] <= op;
            routine.ops[op].stream() == StreamKind::Compute
                && collectives.get(finished).is_some_and(independent)
        };
        let ops = routine.ops.iter().enumerate();
        let overlapped = ops.map(|(index, op)| op.overlapped.unwrap_or_else(|| overlapped(index))).collect();
        Self { overlapped, waits, finished_before }
    }
}

impl BufferUse {
    fn conflicts(&self, other: &Self) -> bool {
        (self.access == Access::Write || other.access == Access::Write)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}
