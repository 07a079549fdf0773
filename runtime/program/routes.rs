//! The all-to-all of rows that are sorted by expert, whose counts only the device knows.

use super::kernels::{Pack, Regroup};
use super::{Collective, Fused, Gemm, Group, Op, Operation, Transfer, View, Work, padded_rows};
use super::{Kernel, Program};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use std::collections::HashMap;

/// Which way rows go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the ranks that route them to their experts: a dispatch.
    ToExperts,
    /// Back again: a combine.
    ToTokens,
}

/// What a fused op of experts has beside its all-to-all and its GEMM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedRoutes<M> {
    pub direction: Direction,
    /// The kernel that runs between the two in the unfused form. The matrix that it shares with the all-to-all is only
    /// scratch memory.
    pub pack: Pack<M>,
    /// `all_counts`, `lengths` and `origins` are the [`Regroup`] kernel's tables of the same names.
    pub all_counts: M,
    pub lengths: M,
    pub origins: M,
}

/// The tables that say where one microbatch's rows go in one layer of experts.
#[derive(Clone, Copy)]
pub struct ExpertRoutes {
    pub group: Group,
    pub regroup: Regroup<View>,
}

impl ExpertRoutes {
    /// For `experts` in the whole group, and a rank that may be sent up to `arrivals` rows. `words` makes a matrix of `u32`.
    pub fn new(group: Group, experts: u64, arrivals: u64, mut words: impl FnMut(u64, u64) -> View) -> Self {
        let members = group.size as u64;
        let rows = padded_rows(arrivals, experts / members, GROUP_ALIGNMENT);
        let regroup = Regroup {
            all_counts: words(members, experts),
            extents: words(2 * members, 2),
            counts: words(1, experts / members),
            lengths: words(1, 2),
            row_of_arrival: words(arrivals, 1),
            arrival_of_row: words(rows, 1),
            origins: words(rows, 2),
            me: group.me as u32,
        };
        Self { group, regroup }
    }

    /// The most rows that arrive.
    pub fn arrivals(&self) -> u64 {
        self.regroup.row_of_arrival.mat.rows
    }

    /// The most rows that the arrivals take once each expert's rows are padded.
    pub fn padded_rows(&self) -> u64 {
        self.regroup.arrival_of_row.mat.rows
    }

    /// The all-gather of each member's number of rows for each expert. [`Self::regroup`] follows it.
    pub fn gather_counts(&self, own_counts: View) -> Collective<View> {
        let counts = vec![1; self.group.size];
        let operation = Operation::AllGather { input: own_counts, out: self.regroup.all_counts, counts };
        Collective { group: self.group, operation }
    }

    /// The all-to-all between this rank's `routed` rows and the `arrivals` of its experts.
    pub fn exchange(&self, direction: Direction, routed: View, arrivals: View) -> Collective<View> {
        let messages = |data, first_extent: usize| {
            let extent = |member| Some(self.regroup.extents.rows((first_extent + member) as u64, 1));
            let message = |member| Transfer { extent: extent(member), ..Transfer::whole(member, data) };
            (0..self.group.size).map(message).collect()
        };
        let routed = messages(routed, 0);
        let arrivals = messages(arrivals, self.group.size);
        let operation = match direction {
            Direction::ToExperts => Operation::Exchange { sends: routed, receives: arrivals },
            Direction::ToTokens => Operation::Exchange { sends: arrivals, receives: routed },
        };
        Collective { group: self.group, operation }
    }

    /// The copy between the `arrivals` and the `grouped` rows of the GEMMs.
    pub fn pack(&self, direction: Direction, arrivals: View, grouped: View) -> Pack<View> {
        let Regroup { lengths, row_of_arrival, arrival_of_row, .. } = self.regroup;
        let limit = |column| Some(lengths.cols(column, 1));
        match direction {
            Direction::ToExperts => {
                Pack { input: arrivals, index: arrival_of_row, limit: limit(1), out: grouped }
            }
            Direction::ToTokens => {
                Pack { input: grouped, index: row_of_arrival, limit: limit(0), out: arrivals }
            }
        }
    }

    /// Dispatch + grouped GEMM, or grouped GEMM + combine. The GEMM is given this rank's experts' counts.
    pub fn fused(&self, direction: Direction, routed: View, arrivals: View, gemm: Gemm<View>) -> Fused<View> {
        let Regroup { all_counts, counts, lengths, origins, .. } = self.regroup;
        let grouped = match (direction, gemm.parts.first()) {
            (Direction::ToTokens, Some((_, epilogue))) => epilogue.out,
            _ => gemm.a,
        };
        let pack = self.pack(direction, arrivals, grouped);
        Fused {
            routes: Some(FusedRoutes { direction, pack, all_counts, lengths, origins }),
            ..Fused::new(self.exchange(direction, routed, arrivals), Gemm { counts: Some(counts), ..gemm })
        }
    }
}

impl Program {
    /// Makes one fused op of each routed all-to-all, the pack next to it and the grouped GEMM next to that.
    pub(super) fn fuse_experts(mut self) -> Self {
        for routine in 0..self.routines.len() {
            let last_uses = self.last_uses(&self.routines[routine]);
            // The `Regroup` kernels seen so far, keyed by the buffer of their `counts`.
            let mut regroups = HashMap::new();
            let ops = &mut self.routines[routine].ops;
            for (index, op) in std::mem::take(ops).into_iter().enumerate() {
                if let Work::Kernel(Kernel::Regroup(regroup)) = op.work {
                    regroups.insert(regroup.counts.buffer, regroup);
                }
                ops.push(op);
                let needed_later =
                    |view: View| self.buffers[view.buffer].persistent || last_uses[view.buffer] > Some(index);
                if let Some(fused) = ops.last_chunk().and_then(|three| fuse(three, &regroups, needed_later)) {
                    ops.splice(ops.len() - 3.., [fused]);
                }
            }
        }
        self
    }
}

/// Fuses three ops, if they are exactly the unfused form of a dispatch + linear or a linear + combine.
fn fuse(
    ops: &[Op; 3],
    regroups: &HashMap<usize, Regroup<View>>,
    needed_later: impl Fn(View) -> bool,
) -> Option<Op> {
    let [first, Op { work: Work::Kernel(Kernel::Pack(pack)), .. }, last] = ops else { return None };
    let (direction, exchange, collective, gemm, arrivals) = match (&first.work, &last.work) {
        (Work::Collective(collective), Work::Kernel(Kernel::Gemm(gemm))) => {
            (Direction::ToExperts, first, collective, gemm, pack.input)
        }
        (Work::Kernel(Kernel::Gemm(gemm)), Work::Collective(collective)) if !needed_later(pack.input) => {
            (Direction::ToTokens, last, collective, gemm, pack.out)
        }
        _ => return None,
    };
    let routes = ExpertRoutes { group: collective.group, regroup: *regroups.get(&gemm.counts?.buffer)? };
    let fused = routes.fused(direction, routed_rows(collective, direction)?, arrivals, gemm.clone());
    let fits = !needed_later(arrivals)
        && fused.apart().iter().eq(ops.iter().map(|op| &op.work))
        && fused.map(|view, _| view.mat).validate().is_ok();
    fits.then(|| Op { work: Work::Fused(fused), ..exchange.clone() })
}

/// The side of an all-to-all that has the rows that this rank routes.
pub(super) fn routed_rows<M: Copy>(collective: &Collective<M>, direction: Direction) -> Option<M> {
    let Operation::Exchange { sends, receives } = &collective.operation else { return None };
    Some(if direction == Direction::ToExperts { sends } else { receives }.first()?.data)
}
