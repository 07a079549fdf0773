//! Proves, before anything runs, that the ranks' programs fit together and cannot deadlock.
//!
//! It assumes the worst of a transport: a collective ends only when every rank that it exchanges a message with,
//! directly or through others, has reached its own side of that message.

use super::{Collective, Mat, Op, Program, Transfer};
use crate::Result;
use crate::error::{error, require};
use std::mem::discriminant;

/// Checks one program for each rank, in rank order.
pub fn check(programs: &[&Program]) -> Result<()> {
    let mut chains = Vec::new();
    for program in programs {
        check_alone(program).map_err(|error| error.within(format_args!("rank {}", program.rank)))?;
        chains.push(Chain { meetings: program.ops.iter().rev().filter_map(Meeting::new).collect() });
    }
    loop {
        let (mut stuck, mut moved) = (None, false);
        for rank in 0..chains.len() {
            while chains[rank].next().is_some() {
                match party(&chains, rank) {
                    Ok(party) => {
                        party.into_iter().for_each(|rank| moved |= chains[rank].meetings.pop().is_some())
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
struct Meeting<'a> {
    op: &'a Op,
    collective: Collective<Mat>,
    sends: Vec<Transfer<Mat>>,
    receives: Vec<Transfer<Mat>>,
}

impl<'a> Meeting<'a> {
    fn new(op: &'a Op) -> Option<Self> {
        let collective = op.collective()?;
        let (sends, receives) = collective.messages();
        Some(Self { op, collective, sends, receives })
    }

    fn is_same_kind(&self, other: &Self) -> bool {
        let kind = |Self { op, collective, .. }: &Self| {
            (collective.group.axis, discriminant(&op.work), discriminant(&collective.operation))
        };
        kind(self) == kind(other)
    }
}

/// A rank's collectives that have not ended, last first.
struct Chain<'a> {
    meetings: Vec<Meeting<'a>>,
}

impl Chain<'_> {
    fn next(&self) -> Option<&Meeting<'_>> {
        self.meetings.last()
    }
}

/// The ranks whose next collectives end together with `first`'s, or why they cannot yet.
fn party(chains: &[Chain], first: usize) -> Result<Vec<usize>, String> {
    let (mut party, mut joined) = (vec![first], std::collections::HashSet::from([first]));
    let mut visited = 0;
    while let Some(&rank) = party.get(visited) {
        visited += 1;
        let Some(ours) = chains[rank].next() else { continue };
        let group = ours.collective.group;
        let sends = ours.sends.iter().map(|send| (send, true));
        for (transfer, sending) in sends.chain(ours.receives.iter().map(|receive| (receive, false))) {
            let peer = group.rank(transfer.member);
            let waits = || format!("rank {rank} waits for rank {peer} at {}", ours.op);
            let theirs = chains
                .get(peer)
                .and_then(Chain::next)
                .ok_or_else(|| waits() + ", which has no more collectives")?;
            let other_side = if sending { &theirs.receives } else { &theirs.sends };
            let Some(other) =
                other_side.iter().find(|other| other.member == group.me && ours.is_same_kind(theirs))
            else {
                return Err(format!("{}, while rank {peer} is at {}", waits(), theirs.op));
            };
            if (transfer.bytes(), transfer.data.dtype) != (other.bytes(), other.data.dtype) {
                let size = |t: &Transfer<Mat>| format!("{} bytes of {}", t.bytes(), t.data.dtype.name());
                return Err(format!(
                    "{} with {}, where rank {peer} has {}",
                    waits(),
                    size(transfer),
                    size(other)
                ));
            }
            if joined.insert(peer) {
                party.push(peer);
            }
        }
    }
    Ok(party)
}
