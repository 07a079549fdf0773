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

/// Checks the messages among some ranks: those that the chains were made for, in the same order.
pub fn check_chains(mut chains: Vec<Chain>) -> Result<()> {
    loop {
        let mut stuck = None;
        let mut moved = false;
        for index in 0..chains.len() {
            while chains[index].next().is_some() {
                match party(&chains, index) {
                    Ok(party) => {
                        party.into_iter().for_each(|index| moved |= chains[index].meetings.pop().is_some())
                    }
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

/// Shapes fit, views stay inside their buffers, and nothing reads a temporary that nothing has written.
fn check_alone(program: &Program) -> Result<()> {
    let mut written: Vec<bool> = program.buffers.iter().map(|buffer| buffer.persistent).collect();
    for op in &program.ops {
        op.work.map(|view, _| view.mat).validate().map_err(|error| error.within(op.tag))?;
        for (view, access) in op.accesses().into_iter().filter(|(view, _)| !view.mat.is_empty()) {
            let end = view.mat.address + view.mat.extent();
            require!(end <= program.buffers[view.buffer].bytes, "{op} reaches past the end of a buffer");
            written[view.buffer] |= access == super::Access::Write;
            require!(written[view.buffer], "{op} reads a buffer that nothing has written");
        }
    }
    Ok(())
}

/// One rank's side of a collective.
struct Meeting {
    /// The op, as messages name it.
    op: String,
    group: Group,
    kind: (Axis, Discriminant<Work<View>>, Discriminant<Operation<Mat>>),
    sends: Vec<Transfer<Mat>>,
    receives: Vec<Transfer<Mat>>,
}

/// What the checker keeps of a program: its collectives that have not ended, last first.
pub struct Chain {
    rank: usize,
    meetings: Vec<Meeting>,
}

impl Chain {
    /// Checks a program by itself, and keeps its messages with these ranks, which are in order.
    pub fn new(program: &Program, among: &[usize]) -> Result<Self> {
        let rank = program.rank;
        check_alone(program).map_err(|error| error.within(format_args!("rank {rank}")))?;
        let mut members = BTreeMap::<Group, Vec<usize>>::new();
        let meeting = |op: &Op| {
            let collective = op.collective()?;
            let group = collective.group;
            let present = || among.iter().filter_map(|&rank| group.member(rank)).collect();
            let (sends, receives) = collective.messages_with(members.entry(group).or_insert_with(present));
            let kind = (group.axis, discriminant(&op.work), discriminant(&collective.operation));
            Some(Meeting { op: op.to_string(), group, kind, sends, receives })
        };
        Ok(Self { rank, meetings: program.ops.iter().rev().filter_map(meeting).collect() })
    }

    fn next(&self) -> Option<&Meeting> {
        self.meetings.last()
    }
}

/// The chains whose next collectives end together with `first`'s, or why they cannot yet.
fn party(chains: &[Chain], first: usize) -> Result<Vec<usize>, String> {
    let mut party = vec![first];
    let mut joined = std::collections::HashSet::from([first]);
    let mut visited = 0;
    while let Some(&index) = party.get(visited) {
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
                party.push(place);
            }
        }
    }
    Ok(party)
}
