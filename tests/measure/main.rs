//! The probes, the suite and traces: on the CPU and, with `--ignored`, on the GPU over each transport.

#[macro_use]
#[allow(dead_code)]
#[path = "../training/ranks.rs"]
mod ranks;

mod broken;
mod probes;
mod public;
mod suite;
mod trace;

use std::path::Path;
use warpweave::tools::row::Row;

fn table(path: impl AsRef<Path>) -> Vec<Row> {
    Row::from_csv(std::fs::File::open(path).unwrap()).unwrap()
}

/// Checks that a table starts with the original PyTorch script's columns, and says where it was measured.
#[track_caller]
fn has_columns(rows: &[Row], columns: &str) {
    let names = rows[0].names().collect::<Vec<_>>().join(",");
    assert!(
        names.starts_with(&format!("{columns},")) && names.contains("transport,times_meaningful"),
        "{names}"
    );
}
