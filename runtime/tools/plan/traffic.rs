//! What a rank puts into its collectives in one step.

use crate::program::{Axis, Collective, Mat, Op, Operation, Phase, Program};
use serde::Serialize;
use std::collections::BTreeMap;

/// One kind of collective in one group. In the pipeline, a call is a message sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Traffic {
    pub group: &'static str,
    pub ranks: usize,
    pub collective: &'static str,
    pub calls: u64,
    /// With the experts equally loaded.
    pub bytes: u64,
    /// If every row chose this rank's experts.
    pub worst_bytes: u64,
}

/// `fill` is the part of their room that equally loaded experts use.
pub fn traffic(program: &Program, fill: f64) -> Vec<Traffic> {
    let mut rows = BTreeMap::new();
    for (op, collective) in program.main().ops.iter().filter_map(|op| Some((op, op.collective()?))) {
        let group = collective.group;
        let (name, calls, worst_bytes) = match &collective.operation {
            Operation::Exchange { sends, .. } if group.axis == Axis::Pp => {
                ("Send", sends.len() as u64, sends.iter().map(|send| send.bytes()).sum())
            }
            _ => (
                collective.name(),
                1,
                routed_bytes(op, &collective, 1.0).map_or(collective.payload_bytes(), |[sent, _]| sent),
            ),
        };
        let none = Traffic {
            group: group.axis.name(),
            ranks: group.size,
            collective: name,
            calls: 0,
            bytes: 0,
            worst_bytes: 0,
        };
        let row = rows.entry((group.axis, name)).or_insert(none);
        row.calls += calls;
        row.bytes += routed_bytes(op, &collective, fill).map_or(worst_bytes, |[sent, _]| sent);
        row.worst_bytes += worst_bytes;
    }
    rows.into_values().collect()
}

/// All that a routed exchange sends and receives, this rank's own share included, if its experts' room is this full.
pub(super) fn routed_bytes(op: &Op, collective: &Collective<Mat>, fill: f64) -> Option<[u64; 2]> {
    let Operation::Exchange { sends, receives } = &collective.operation else { return None };
    // The messages of one direction all lie in one matrix. The tokens' is always full.
    let [sent, received] =
        [sends.first().filter(|_| collective.is_routed())?.bytes(), receives.first()?.bytes()];
    let part = |room: u64| (room as f64 * fill).round() as u64;
    let to_experts = matches!(op.tag.phase, Phase::Dispatch | Phase::BackwardCombine);
    Some(if to_experts { [sent, part(received)] } else { [part(sent), received] })
}
