//! Seven configurations of the presets, run twice, summarised and checked.

mod configuration;
mod logs;
mod nsys;
mod page;
mod process;
mod report;
mod summaries;

pub use configuration::{CONFIGURATIONS, Configuration};
pub use logs::Logs;
pub use nsys::{Nsys, fingerprints};
pub use process::Trainer;
pub use report::SuiteReport;

use crate::error::{error, require};
use crate::files::Folder;
use crate::tools::presets::Mode;
use crate::tools::row::Row;
use crate::train::Trace;
use crate::{Error, Result};
use std::fmt;
use std::path::{Path, PathBuf};

pub const EXPERIMENT: &str = "ch32_multidim_parallel";
const REPLICATES: u64 = 2;
const WARMUP: u64 = 3;
const MAX_CYCLES: u64 = 1000;

/// One training run that the suite asks for.
pub struct Run {
    pub configuration: Configuration,
    pub warmup: u64,
    pub cycles: u64,
    /// Where its CSV and JSON files go.
    pub rows: PathBuf,
    pub log: PathBuf,
    pub trace: Option<PathBuf>,
}

/// How a check came out.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Holds(bool),
    /// So many of so many.
    Count(usize, usize),
    /// It did not run, for this reason.
    Skipped(String),
}

impl Verdict {
    fn of(rows: &[Row]) -> Self {
        Self::Count(rows.iter().filter(|row| row.holds("pass")).count(), rows.len())
    }

    pub fn failed(&self) -> bool {
        match *self {
            Self::Holds(holds) => !holds,
            Self::Count(passed, all) => passed < all || all == 0,
            Self::Skipped(_) => false,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = if self.failed() { "FAIL" } else { "PASS" };
        match self {
            Self::Holds(_) => f.write_str(word),
            Self::Count(passed, all) => write!(f, "{passed}/{all} {word}"),
            Self::Skipped(reason) => write!(f, "skipped ({reason})"),
        }
    }
}

/// What came of nsys. Its failure fails the suite, and does not cost it the other results.
pub enum Profile {
    /// NCCL's kernels in each process.
    Fingerprints(Vec<Row>),
    /// It did not run, for this reason.
    Skipped(String),
    Failed(Error),
}

pub struct Results {
    pub logs: Logs,
    pub performance: Vec<Row>,
    pub traffic: Vec<Row>,
    /// The traffic beside a closed formula's.
    pub model: Vec<Row>,
    /// The pipelines' traces, by configuration.
    pub traces: Vec<(&'static str, Trace)>,
    pub profile: Profile,
}

impl Results {
    /// Every check, by its key in the manifest.
    pub fn verdicts(&self) -> [(&'static str, Verdict); 6] {
        let [steps, replicas, reference] = self.logs.checks().map(Verdict::Holds);
        let nsys = match &self.profile {
            Profile::Fingerprints(rows) => Verdict::of(rows),
            Profile::Skipped(reason) => Verdict::Skipped(reason.clone()),
            Profile::Failed(_) => Verdict::Holds(false),
        };
        [
            ("correctness", steps),
            ("replica_equality", replicas),
            ("numeric_reference", reference),
            ("ep_upstream_activation_gradient", Verdict::Holds(self.logs.gradient_returns())),
            ("source_model", Verdict::of(&self.model)),
            ("nsys_paths", nsys),
        ]
    }

    /// Fails if any check did.
    pub fn verdict(&self) -> Result<()> {
        if let Profile::Failed(error) = &self.profile {
            return Err(error!(Failed, "the profile failed (--skip-nsys leaves it out): {error}"));
        }
        let failed: Vec<&str> =
            self.verdicts().iter().filter(|(_, verdict)| verdict.failed()).map(|(key, _)| *key).collect();
        if failed.is_empty() { Ok(()) } else { Err(error!(Failed, "a check failed: {}", failed.join(", "))) }
    }
}

pub struct Suite {
    /// The run folder.
    pub folder: Folder,
    cycles: u64,
}

impl Suite {
    pub fn open(root: &Path, run_id: &str, cycles: u64) -> Result<Self> {
        require!(
            (1..=MAX_CYCLES).contains(&cycles),
            "--cycles is {cycles}, and must be from 1 to {MAX_CYCLES}"
        );
        require!(
            !["", ".", ".."].contains(&run_id) && !run_id.contains(|c: char| c == '/' || c.is_control()),
            "--run-id {run_id:?} must be the name of one folder, with no slash or control character"
        );
        let folder = Folder::open(&root.join("logs").join(EXPERIMENT).join(run_id))?;
        SuiteReport::clear(&folder).map(|()| Self { folder, cycles })
    }

    /// Has `train` do every run, then calls `profile`. `progress` gets a line after each run.
    pub fn run(
        &self,
        train: impl Fn(&Run) -> Result<()>,
        profile: impl FnOnce(&Folder) -> Profile,
        progress: impl Fn(fmt::Arguments),
    ) -> Result<Results> {
        let mut logs = Logs::default();
        for (replicate, run) in self.measured_runs() {
            train(&run)?;
            let own = Logs::read(&run, replicate)?;
            let verdict = Verdict::Holds(own.checks() == [true; 3]);
            progress(format_args!("[parallel] {} r={replicate} {verdict}\n", run.configuration.name));
            logs.append(own);
        }
        let trace = |(file, run): (PathBuf, Run)| {
            train(&run).and_then(|()| Ok((run.configuration.name, logs::read_json(&file)?)))
        };
        Ok(Results {
            performance: summaries::performance(&logs.iterations),
            traffic: summaries::traffic(&logs.operations, self.cycles * REPLICATES),
            model: summaries::model(&logs.operations, self.cycles * REPLICATES),
            traces: self.traced_runs().map(trace).collect::<Result<_>>()?,
            profile: profile(&self.folder),
            logs,
        })
    }

    /// The part of a launcher's ranks other than 0: the same runs in the same order, with no results.
    pub fn follow(&self, train: impl Fn(&Run) -> Result<()>) -> Result<()> {
        let traced = self.traced_runs().map(|(_, run)| run);
        self.measured_runs().map(|(_, run)| run).chain(traced).try_for_each(|run| train(&run))
    }

    /// With their replicate. The order turns round, so that a machine that drifts favours no configuration.
    fn measured_runs(&self) -> impl Iterator<Item = (u64, Run)> {
        (1..=REPLICATES).flat_map(move |replicate| {
            let mut order = CONFIGURATIONS;
            if replicate % 2 == 0 {
                order.reverse();
            }
            order.map(|each| (replicate, self.plan(each, &format!("{}_r{replicate}", each.name))))
        })
    }

    fn plan(&self, configuration: Configuration, name: &str) -> Run {
        let rows = self.folder.path(&format!("raw/rows/{name}"));
        let log = self.folder.path(&format!("raw/runtime/{name}.log"));
        Run { configuration, warmup: WARMUP, cycles: self.cycles, rows, log, trace: None }
    }

    /// Stamps slow a step, so a pipeline's trace has a run of its own.
    fn traced_runs(&self) -> impl Iterator<Item = (PathBuf, Run)> {
        let pipelines =
            CONFIGURATIONS.into_iter().filter(|configuration| configuration.preset.mode == Mode::Pp);
        pipelines.map(|configuration| {
            let name = configuration.name;
            let file = self.folder.path(&format!("raw/traces/{name}.json"));
            let rows = self.folder.path(&format!("raw/traces/rows_{name}"));
            let run = self.plan(configuration, &format!("{name}_trace"));
            (file.clone(), Run { cycles: 2, rows, trace: Some(file), ..run })
        })
    }
}
