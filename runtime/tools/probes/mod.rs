//! Experiments on collectives. Each checks every result that it times, and runs on every transport.

mod affinity;
mod collectives;
mod harness;
mod numerics;
mod semantics;
pub mod streams;
mod sweep;

pub use affinity::Affinity;
pub use collectives::{Collectives, Section};
pub use semantics::{StreamScope, Timing};
pub use sweep::{Pattern, SizeSweep};

use crate::Result;
use crate::backend::Rank;
use crate::error::{error, require};
use crate::files::Folder;
use crate::launch::{Backend, Job, Placement};
use crate::program::{Axis, Mesh};
use crate::tools::row::Row;
use serde::{Deserialize, Serialize};
use streams::{CpuStreams, CudaStreams, Needs, Streams};

/// Sums of this many ranks' data are still exact in bf16.
pub const MAX_WORLD: usize = 64;
const MAX_REPEATS: u64 = 100_000;
const MAX_BYTES: u64 = 1 << 40;

pub trait Probe: Sync {
    /// Refuses what cannot run in this job, and says what each rank needs.
    fn needs(&self, job: &Job) -> Result<Needs>;

    /// Runs one rank's part. A wrong result goes into the findings and is not an error, so that the ranks stay in step.
    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings>;

    /// The text that the command prints.
    fn summary(&self, findings: &Findings) -> String;
}

/// Rows, and the files that they belong in.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Findings(pub Vec<(String, Vec<Row>)>);

impl Findings {
    /// The rows of the files whose names have this ending.
    pub fn rows(&self, ending: &str) -> impl Iterator<Item = &Row> {
        self.0.iter().filter(move |(name, _)| name.ends_with(ending)).flat_map(|(_, rows)| rows)
    }

    /// Fails if any row says that it is not `correct`.
    pub fn require_correct(&self) -> Result<()> {
        let is_wrong = |row: &Row| !row.text("correct").is_empty() && !row.holds("correct");
        self.0.iter().try_for_each(|(name, rows)| match rows.iter().position(is_wrong) {
            Some(index) => Err(error!(Failed, "a check failed: row {} of {name} is not correct", index + 1)),
            None => Ok(()),
        })
    }

    pub fn write(&self, folder: &Folder, placement: &Placement) -> Result<()> {
        self.0.iter().filter(|(_, rows)| !rows.is_empty()).try_for_each(|(name, rows)| {
            folder.write_rows(
                name,
                &rows.iter().map(|row| row.clone().placed(placement)).collect::<Vec<_>>(),
                &[],
            )
        })
    }
}

/// Runs a probe on every rank. The process that holds rank 0 gets all ranks' findings.
pub fn run(job: &Job, probe: &impl Probe) -> Result<Option<Findings>> {
    fn on_rank(probe: &impl Probe, streams: &impl Streams) -> Result<Findings> {
        let ranks = streams.rank().all_gather_value(&probe.measure(streams)?)?;
        Ok(Findings(ranks.into_iter().flat_map(|findings| findings.0).collect()))
    }
    let needs = probe.needs(job)?;
    let world = |rank: &dyn Rank| Mesh::new(job.world, 1, 1).group(Axis::World, rank.rank());
    if job.backend == Backend::Cpu {
        return job
            .run_on_cpus(|rank| on_rank(probe, &CpuStreams::open(rank, world(rank), needs)?))
            .map(Some);
    }
    job.run_on_gpus(|rank| {
        on_rank(probe, &CudaStreams::open(rank, world(rank), needs)?).map_err(|error| rank.abandon(error))
    })
}

fn check_repeats(flag: &str, count: u64, least: u64) -> Result<()> {
    require!(
        (least..=MAX_REPEATS).contains(&count),
        "{flag} is {count}, and must be from {least} to {MAX_REPEATS}"
    );
    Ok(())
}

/// Checks a size flag, and returns the bytes in `count` units.
fn check_size(flag: &str, count: u64, unit: u64) -> Result<u64> {
    let most = MAX_BYTES / unit;
    require!((1..=most).contains(&count), "{flag} is {count}, and must be from 1 to {most}");
    Ok(count * unit)
}
