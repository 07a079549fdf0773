//! The suite's configurations, and the traffic that each should have.

use crate::program::DType;
use crate::tools::presets::{Mode, Preset, WORLD};

#[derive(Clone, Copy, Debug)]
pub struct Configuration {
    pub name: &'static str,
    pub preset: Preset,
    /// Whether it is profiled under nsys. The rest differ from a profiled one only in their sizes or counts.
    pub profiled: bool,
}

const fn profiled(name: &'static str, mode: Mode, batch: u64, microbatches: u64) -> Configuration {
    let preset = Preset { mode, batch, d_model: 512, hidden: 1024, microbatches, dtype: DType::F32 };
    Configuration { name, preset, profiled: true }
}

pub const CONFIGURATIONS: [Configuration; 7] = [
    Configuration { profiled: false, ..profiled("tp_ar_b32", Mode::TpAr, 32, 1) },
    profiled("tp_ar_b128", Mode::TpAr, 128, 1),
    profiled("tp_sp_b128", Mode::TpSp, 128, 1),
    Configuration { profiled: false, ..profiled("pp_mb1", Mode::Pp, 64, 1) },
    profiled("pp_mb8", Mode::Pp, 64, 8),
    profiled("ep_balanced", Mode::EpBalanced, 128, 1),
    profiled("ep_skewed", Mode::EpSkewed, 128, 1),
];

/// How much of one kind of collective a step should have.
pub struct ExpectedTraffic {
    pub operation: &'static str,
    /// The number of calls on each rank.
    pub calls: u64,
    /// The payload, summed over all ranks and calls.
    pub bytes: u64,
}

impl Configuration {
    /// Works out the traffic from the sizes alone, so that it shares no code with the lowering that it checks.
    pub fn expected_traffic(&self) -> Vec<ExpectedTraffic> {
        let Preset { mode, batch, d_model, hidden, microbatches, dtype } = self.preset;
        let activation = batch * d_model;
        let weight = hidden * d_model;
        // `elements` is the mean over the ranks, so it is the same however the experts' load is skewed.
        let traffic = |operation, calls, elements: u64| ExpectedTraffic {
            operation,
            calls,
            bytes: WORLD as u64 * elements * dtype.bytes(),
        };
        match mode {
            // The ranks sum the output and its gradient, and the replicas sum half of each of two weight gradients.
            Mode::TpAr => vec![traffic("AllReduce", 4, 2 * activation + weight)],
            Mode::TpSp => {
                vec![
                    traffic("AllReduce", 2, weight),
                    traffic("AllGather", 2, activation),
                    traffic("ReduceScatter", 2, 2 * activation),
                ]
            }
            Mode::Pp => vec![
                traffic("AllReduce", 1, weight),
                traffic("Send", microbatches, batch * hidden),
                traffic("Recv", microbatches, batch * hidden),
            ],
            // Half of the batch goes to the experts and back, and so does its gradient.
            Mode::EpBalanced | Mode::EpSkewed => {
                vec![traffic("AllReduce", 1, d_model * d_model), traffic("AllToAll", 4, 2 * activation)]
            }
        }
    }
}
