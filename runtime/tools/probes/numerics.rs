//! Sums that f16 gets right in some update_params only. The rows hold whatever the transport returned.

use super::collectives::Log;
use super::rig::Rig;
use crate::Result;
use crate::program::DType;
use crate::tools::probes::streams::Queues;
use crate::tools::row::row;
use crate::values::{decode, encode};

pub const RANKS: usize = 4;
/// Room for the cases, their sums and every rank's copy of those.
pub const BYTES: u64 = 4 << 10;

const SCENARIOS: [(&str, [f32; RANKS]); 3] = [
    ("lost-unit-2048", [2048.0, 1.0, -2048.0, 0.0]),
    ("lost-unit-10000", [10000.0, 1.0, -10000.0, 0.0]),
    ("finite-overflow", [65504.0, 65504.0, -65504.0, -65504.0]),
];

/// Every way to deal each scenario's values to the ranks, in lexicographic order.
fn cases() -> Vec<(&'static str, [f32; RANKS])> {
    let update_params = (0..256).map(|digits: usize| [6, 4, 2, 0].map(|shift| digits >> shift & 3));
    let update_params = update_params.filter(|order| (0..RANKS).all(|place| order.contains(&place)));
    let deal = |(name, values): (_, [f32; RANKS])| {
        update_params.clone().map(move |order| (name, order.map(|at| values[at])))
    };
    SCENARIOS.into_iter().flat_map(deal).collect()
}

/// The sums, and whether every rank got the same.
fn reduce<Q: Queues>(rig: &Rig<Q>, dtype: DType, own: &[f32]) -> Result<(Vec<f32>, bool)> {
    let length = own.len() as u64;
    let [sums, copies] = rig.place(dtype, [length, length * RANKS as u64]);
    rig.queues.write(sums.address, &encode(dtype, own))?;
    rig.poison(copies)?;
    rig.run(&[&rig.all_reduce(sums, sums)?, &rig.all_gather(sums, copies)?])?;
    let [sums, copies] = [sums, copies].map(|mat| rig.queues.read(mat.address, mat.extent()));
    let sums = decode(dtype, &sums?);
    let copies = decode(dtype, &copies?);
    let equal = copies.iter().zip(sums.iter().cycle()).all(|(a, b)| a == b || a.is_nan() && b.is_nan());
    Ok((sums, equal))
}

pub fn measure<Q: Queues>(rig: &Rig<Q>, log: &mut Log) -> Result<()> {
    let cases = cases();
    let own: Vec<f32> = cases.iter().map(|(_, values)| values[rig.rank]).collect();
    let (halves, halves_equal) = reduce(rig, DType::F16, &own)?;
    let (singles, singles_equal) = reduce(rig, DType::F32, &own)?;
    log.contract("fp16-replicas-equal".into(), halves_equal, "every rank has the same f16 sums");
    log.contract("fp32-replicas-equal".into(), singles_equal, "every rank has the same f32 sums");

    let mut exact = true;
    for (case_id, (scenario, values)) in cases.into_iter().enumerate() {
        let real: f64 = values.map(f64::from).iter().sum();
        let [half, single] = [halves[case_id], singles[case_id]].map(f64::from);
        let error = |sum: f64| if sum.is_finite() { (sum - real).abs() } else { f64::INFINITY };
        exact &= single == real;
        log.row(row! {
            case_id,
            scenario,
            rank_values: values.map(|value| value.to_string()).join("/"),
            expected_real_sum: real,
            fp16_result: half,
            fp32_result: single,
            fp16_abs_error: error(half),
            fp32_abs_error: error(single),
            fp16_matches_real_sum: half == real,
            fp32_matches_real_sum: single == real,
        });
    }
    log.contract("fp32-matches-reference".into(), exact, "every f32 sum is exact");
    Ok(())
}
