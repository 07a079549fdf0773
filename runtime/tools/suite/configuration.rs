//! The suite's configurations, and the traffic that each should have.

use crate::program::DType;
use crate::tools::presets::{Mode, Preset, WORLD};

#[derive(Clone, Copy, Debug)]
pub struct Configuration {
    pub name: &'static str,
    pub preset: Preset,
    /// Whether nsys looks at it. The others have the same collectives at other sizes or counts.
    pub profiled: bool,
}

const fn configuration(
    name: &'static str,
    mode: Mode,
    batch: u64,
    microbatches: u64,
    profiled: bool,
) -> Configuration {
    let preset = Preset { mode, batch, d_model: 512, hidden: 1024, microbatches, dtype: DType::F32 };
    Configuration { name, preset, profiled }
}

pub const CONFIGURATIONS: [Configuration; 7] = [
    configuration("tp_ar_b32", Mode::TpAr, 32, 1, false),
    configuration("tp_ar_b128", Mode::TpAr, 128, 1, true),
    configuration("tp_sp_b128", Mode::TpSp, 128, 1, true),
    configuration("pp_mb1", Mode::Pp, 64, 1, false),
    configuration("pp_mb8", Mode::Pp, 64, 8, true),
    configuration("ep_balanced", Mode::EpBalanced, 128, 1, true),
    configuration("ep_skewed", Mode::EpSkewed, 128, 1, true),
];

/// One kind of collective in one step.
pub struct Traffic {
    pub operation: &'static str,
    /// On each rank.
    pub calls: u64,
    /// Over all ranks and calls.
    pub bytes: u64,
}

impl Configuration {
    /// From the sizes alone. It shares nothing with the lowering that it checks.
    pub fn expected_traffic(&self) -> Vec<Traffic> {
        let Preset { mode, batch, d_model, hidden, microbatches, dtype } = self.preset;
        let activation = batch * d_model;
        let weight = hidden * d_model;
        // `elements` is the mean over the ranks, so it is the same however the experts' load is skewed.
        let of = |operation, calls, elements: u64| Traffic {
            operation,
            calls,
            bytes: WORLD as u64 * elements * dtype.bytes(),
        };
        match mode {
            // The output and its gradient, and half of each of two weights.
            Mode::TpAr => vec![of("AllReduce", 4, 2 * activation + weight)],
            Mode::TpSp => {
                vec![
                    of("AllReduce", 2, weight),
                    of("AllGather", 2, activation),
                    of("ReduceScatter", 2, 2 * activation),
                ]
            }
            Mode::Pp => vec![
                of("AllReduce", 1, weight),
                of("Send", microbatches, batch * hidden),
                of("Recv", microbatches, batch * hidden),
            ],
            // Half of the batch goes there and back, and so does its gradient.
            Mode::EpBalanced | Mode::EpSkewed => {
                vec![of("AllReduce", 1, d_model * d_model), of("AllToAll", 4, 2 * activation)]
            }
        }
    }
}
