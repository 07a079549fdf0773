//! Proves, before anything runs, that the ranks' programs fit together and cannot deadlock.
//!
//! It assumes the worst of a transport: a collective ends only when every rank that it exchanges a message with,
//! directly or through others, has reached its own side of that message.

use super::{Axis, Group, Mat, Op, Operation, Program, Transfer, View, Work};
use crate::Result;
use crate::error::{error, require};
use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};

/// Checks one program for each rank, in rank order.
pub fn check(programs: &[&Program]) -> Result<()> {
    let ranks: Vec<usize> = programs.iter().map(|program| program.rank).collect();
    check_chains(programs.iter().map(|program| Chain::new(program, &ranks)).collect::<Result<_>>()?)
}

/// Checks the messages among a subset of the ranks. `chains` has one for each rank of that subset, in rank order.
pub fn check_chains(mut chains: Vec<Chain>) -> Result<()> {
    loop {
        let mut stuck = None;
        let mut moved = false;
        for index in 0..chains.len() {
            while chains[index].next().is_some() {
                match ending_together(&chains, index) {
                    Ok(ending_together) => ending_together
                        .into_iter()
                        .for_each(|index| moved |= chains[index].pending.pop().is_some()),
                    Err(reason) => {
                        stuck.get_or_insert(reason);
                        break;
                    }
                }
            }
        }
        match stuck {
            None => return Ok(()),
            Some(reason) if !moved => return Err(error!(Input, "the ranks would deadlock: {reason}")),
            Some(_) => {}
        }
    }
}

/// Checks that shapes fit, that views stay inside their buffers, and that no routine reads an unwritten temporary.
fn check_alone(program: &Program) -> Result<()> {
    program.check_bounds()?;
    for routine in &program.routines {
        let mut written: Vec<bool> = program.buffers.iter().map(|buffer| buffer.persistent).collect();
        for op in &routine.ops {
            op.work.map(|view, _| view.mat).validate().map_err(|error| error.within(op.tag))?;
            for (view, access) in op.accesses().into_iter().filter(|(view, _)| !view.mat.is_empty()) {
                written[view.buffer] |= access == super::Access::Write;
                require!(written[view.buffer], "{op} reads a buffer that nothing has written");
            }
        }
    }
    Ok(())
}

/// One rank's side of a collective.
struct CollectiveSide {
    /// The op's name for error messages.
    op: String,
    group: Group,
    /// Its routine, its axis, whether it is fused, and its operation. The other ranks' sides must have the same.
    kind: (usize, Axis, Discriminant<Work<View>>, Discriminant<Operation<Mat>>),
    sends: Vec<Transfer<Mat>>,
    receives: Vec<Transfer<Mat>>,
}

/// What the checker keeps of a program: its collectives that have not ended, last first.
pub struct Chain {
    rank: usize,
    pending: Vec<CollectiveSide>,
}

impl Chain {
    /// Checks a program by itself, and keeps its messages to and from the ranks in `among`, which must be sorted.
    pub fn new(program: &Program, among: &[usize]) -> Result<Self> {
        let rank = program.rank;
        check_alone(program).map_err(|error| error.within(format_args!("rank {rank}")))?;
        let mut members = BTreeMap::<Group, Vec<usize>>::new();
        let side = |(routine, op): (usize, &Op)| {
            let collective = op.collective()?;
            let group = collective.group;
            let present = || among.iter().filter_map(|&rank| group.member(rank)).collect();
            let (sends, receives) = collective.messages_with(members.entry(group).or_insert_with(present));
            let kind = (routine, group.axis, discriminant(&op.work), discriminant(&collective.operation));
            Some(CollectiveSide { op: op.to_string(), group, kind, sends, receives })
        };
        let routines = program.routines.iter().enumerate();
        let ops = routines.flat_map(|(index, routine)| routine.ops.iter().map(move |op| (index, op)));
        Ok(Self { rank, pending: ops.rev().filter_map(side).collect() })
    }

    fn next(&self) -> Option<&CollectiveSide> {
        self.pending.last()
    }
}

/// The chains whose next collectives end together with `first`'s, or why they cannot yet.
fn ending_together(chains: &[Chain], first: usize) -> Result<Vec<usize>, String> {
    let mut ending_together = vec![first];
    let mut joined = std::collections::HashSet::from([first]);
    let mut visited = 0;
    while let Some(&index) = ending_together.get(visited) {
        visited += 1;
        let Some(ours) = chains[index].next() else { continue };
        let rank = chains[index].rank;
        let group = ours.group;
        let sends = ours.sends.iter().map(|send| (send, true));
        for (transfer, sending) in sends.chain(ours.receives.iter().map(|receive| (receive, false))) {
            let peer = group.rank(transfer.member);
            let waits = || format!("rank {rank} waits for rank {peer} at {}", ours.op);
            let place = chains.partition_point(|chain| chain.rank < peer);
            let theirs = chains
                .get(place)
                .and_then(Chain::next)
                .ok_or_else(|| waits() + ", which has no more collectives")?;
            let other_side = if sending { &theirs.receives } else { &theirs.sends };
            let Some(other) =
                other_side.iter().find(|other| other.member == group.me && ours.kind == theirs.kind)
            else {
                return Err(format!("{}, while rank {peer} is at {}", waits(), theirs.op));
            };
            // Of a routed message, only the size of a row is known.
            let known = |t: &Transfer<Mat>| match t.extent {
                Some(_) => ("routed rows of ", t.data.cols * t.data.dtype.bytes(), t.data.dtype),
                None => ("", t.bytes(), t.data.dtype),
            };
            if known(transfer) != known(other) {
                let size = |t| {
                    let (kind, bytes, dtype) = known(t);
                    format!("{kind}{bytes} bytes of {}", dtype.name())
                };
                return Err(format!(
                    "{} with {}, where rank {peer} has {}",
                    waits(),
                    size(transfer),
                    size(other)
                ));
            }
            if joined.insert(place) {
                ending_together.push(place);
            }
        }
    }
    Ok(ending_together)
}
