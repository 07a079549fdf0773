//! Sums that f16 gets right only if it adds in certain orders. The rows hold whatever the transport returned.

use super::collectives::SectionLog;
use super::harness::Harness;
use super::streams::Streams;
use crate::Result;
use crate::program::DType;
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

/// Every way to assign each scenario's values to the ranks, in lexicographic order.
fn cases() -> Vec<(&'static str, [f32; RANKS])> {
    let orders = (0..256).map(|digits: usize| [6, 4, 2, 0].map(|shift| digits >> shift & 3));
    let orders = orders.filter(|order| (0..RANKS).all(|place| order.contains(&place)));
    let assign = |(name, values): (_, [f32; RANKS])| {
        orders.clone().map(move |order| (name, order.map(|at| values[at])))
    };
    SCENARIOS.into_iter().flat_map(assign).collect()
}

/// All-reduces this rank's values. Returns the sums, and whether every rank got the same ones.
fn reduce<S: Streams>(harness: &Harness<S>, dtype: DType, own: &[f32]) -> Result<(Vec<f32>, bool)> {
    let length = own.len() as u64;
    let [sums, copies] = harness.lay_out(dtype, [length, length * RANKS as u64]);
    harness.streams.write(sums.address, &encode(dtype, own))?;
    harness.fill_with_nan(copies)?;
    harness.run(&[&harness.all_reduce(sums, sums)?, &harness.all_gather(sums, copies)?])?;
    let [sums, copies] = [sums, copies].map(|mat| harness.streams.read(mat.address, mat.extent()));
    let sums = decode(dtype, &sums?);
    let copies = decode(dtype, &copies?);
    let equal = copies.iter().zip(sums.iter().cycle()).all(|(a, b)| a == b || a.is_nan() && b.is_nan());
    Ok((sums, equal))
}

pub fn measure<S: Streams>(harness: &Harness<S>, log: &mut SectionLog) -> Result<()> {
    let cases = cases();
    let own: Vec<f32> = cases.iter().map(|(_, values)| values[harness.rank]).collect();
    let (halves, halves_equal) = reduce(harness, DType::F16, &own)?;
    let (singles, singles_equal) = reduce(harness, DType::F32, &own)?;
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
