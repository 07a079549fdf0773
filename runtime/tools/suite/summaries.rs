//! The suite's tables, from its logs.

use super::CONFIGURATIONS;
use crate::tools::presets::WORLD;
use crate::tools::row::{Row, groups, numbers, row};
use crate::tools::statistics::{quantile, variation};

fn sorted_groups<'a>(rows: &'a [Row], keys: &[&str]) -> Vec<Vec<&'a Row>> {
    let mut groups = groups(rows, keys);
    groups.sort_by_key(|group| keys.iter().map(|key| group[0].text(key)).collect::<Vec<_>>());
    groups
}

/// A step lasts as long as its slowest rank: a mean over the ranks would flatter a pipeline or a skewed load.
pub fn performance(iterations: &[Row]) -> Vec<Row> {
    let summarise = |rows: Vec<&Row>| {
        let steps = groups(rows.iter().copied(), &["replicate", "iteration"]);
        let critical =
            |name| steps.iter().map(|ranks| quantile(&numbers(ranks, name), 1.0)).collect::<Vec<_>>();
        let gpu = critical("step_gpu_us");
        let host = critical("step_host_us");
        row! {
            config: rows[0].text("config"),
            logical_iterations: steps.len(),
            median_critical_gpu_us: quantile(&gpu, 0.5),
            p95_critical_gpu_us: quantile(&gpu, 0.95),
            median_critical_host_us: quantile(&host, 0.5),
            p95_critical_host_us: quantile(&host, 0.95),
            host_cv_percent: 100.0 * variation(&host),
        }
    };
    sorted_groups(iterations, &["config"]).into_iter().map(summarise).collect()
}

pub fn traffic(operations: &[Row], steps: u64) -> Vec<Row> {
    let keys = ["config", "phase", "operation", "group"];
    let summarise = |rows: Vec<&Row>| {
        // Both members log a collective, and each logs its own end of a message.
        let loggers = if matches!(rows[0].text("operation"), "Send" | "Recv") { 1 } else { 2 };
        let payloads = numbers(&rows, "payload_bytes");
        keys.iter().fold(Row::default(), |row, key| row.with(key, rows[0].text(key))).and(row! {
            rows: rows.len(),
            calls_per_group_iteration: rows.len() as f64 / (steps * loggers) as f64,
            median_payload_bytes: quantile(&payloads, 0.5),
            max_payload_bytes: quantile(&payloads, 1.0) as u64,
        })
    };
    sorted_groups(operations, &keys).into_iter().map(summarise).collect()
}

/// Compares the logged traffic with the formula's, in totals over all ranks and steps.
/// A collective that the formula does not name has a row too, and fails.
pub fn traffic_model(operations: &[Row], steps: u64) -> Vec<Row> {
    let mut model = Vec::new();
    for configuration in CONFIGURATIONS {
        let config = configuration.name;
        let formula = configuration.expected_traffic();
        let logged = || operations.iter().filter(|row| row.text("config") == config);
        let mut names: Vec<&str> = formula.iter().map(|traffic| traffic.operation).collect();
        names.extend(logged().map(|row| row.text("operation")));
        names.sort_unstable();
        names.dedup();
        for operation in names {
            let expected = formula.iter().find(|traffic| traffic.operation == operation);
            let expected_calls = expected.map_or(0, |traffic| steps * WORLD as u64 * traffic.calls);
            let expected_bytes = expected.map_or(0, |traffic| steps * traffic.bytes);
            let rows: Vec<&Row> = logged().filter(|row| row.text("operation") == operation).collect();
            let observed_calls = rows.len() as u64;
            let observed_bytes = numbers(&rows, "payload_bytes").iter().sum::<f64>() as u64;
            let pass = u8::from((expected_calls, expected_bytes) == (observed_calls, observed_bytes));
            model.push(row! { config, operation, steps, expected_calls, observed_calls, expected_bytes, observed_bytes, pass });
        }
    }
    model
}

#[test]
fn a_step_takes_as_long_as_its_slowest_rank() {
    let step = |iteration: u64, us: f64| row! { config: "a", replicate: 1u64, iteration, step_gpu_us: us, step_host_us: 2.0 * us };
    let [summary] = &performance(&[step(0, 1.0), step(1, 30.0), step(0, 10.0), step(1, 2.0)])[..] else {
        panic!()
    };
    let figures: Vec<f64> = summary.names().skip(1).map(|name| summary.number(name)).collect();
    assert_eq!(figures, [2.0, 20.0, 29.0, 40.0, 58.0, 50.0]);
}
