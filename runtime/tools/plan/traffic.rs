//! What a rank puts into its collectives in one step.

use crate::program::{Axis, Collective, Mat, Op, Operation, Phase, Program};
use serde::Serialize;
use std::collections::BTreeMap;

/// One kind of collective in one group. In the pipeline, a call is a message sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CollectiveTraffic {
    pub group: &'static str,
    pub ranks: usize,
    pub collective: &'static str,
    pub calls: u64,
    /// The bytes that it puts in, with the experts equally loaded.
    pub bytes: u64,
    /// The bytes that it puts in if every token chose this rank's experts.
    pub worst_bytes: u64,
}

/// A row for each kind of collective in each group. `fill` is the fraction of their buffers that equally loaded experts
/// use.
pub fn traffic(program: &Program, fill: f64) -> Vec<CollectiveTraffic> {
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
        let none = CollectiveTraffic {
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

/// All that a routed exchange sends and receives, this rank's message to itself included, if its experts' buffers
/// are this full.
pub(super) fn routed_bytes(op: &Op, collective: &Collective<Mat>, fill: f64) -> Option<[u64; 2]> {
    let Operation::Exchange { sends, receives } = &collective.operation else { return None };
    // All messages of one direction lie in one matrix. The one on the tokens' side is always full, and only the one on
    // the experts' side depends on the load.
    let sent = sends.first().filter(|_| collective.is_routed())?.bytes();
    let received = receives.first()?.bytes();
    let part = |room: u64| (room as f64 * fill).round() as u64;
    let to_experts = matches!(op.tag.phase, Phase::Dispatch | Phase::BackwardCombine);
    Some(if to_experts { [sent, part(received)] } else { [part(sent), received] })
}
