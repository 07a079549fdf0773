//! Races under criterion. Each of its samples times every entrant, so that all see the same temperature and clocks.

use criterion::{Criterion, SamplingMode};
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use warpweave::files::Folder;
use warpweave::tools::statistics::{geometric_mean, quantile};

const SAMPLES: usize = 10;

/// A name, and a function that runs something so many times and returns the microseconds of one.
pub type Entrant<'a> = (String, Box<dyn FnMut(u64) -> f64 + 'a>);

pub fn entrant<'a>(name: impl Into<String>, time: impl FnMut(u64) -> f64 + 'a) -> Entrant<'a> {
    (name.into(), Box::new(time))
}

/// A race whose results have been checked. We are the first entrant.
pub struct Heat<'a> {
    pub entrants: Vec<Entrant<'a>>,
    /// What one run does: floating-point operations, or bytes.
    pub work: f64,
    pub note: String,
}

/// Our time against one peer's.
#[derive(serde::Serialize)]
pub struct Row {
    pub group: String,
    pub case: String,
    pub peer: String,
    pub ours_us: f64,
    pub peer_us: f64,
    /// The median over the samples of the peer's time over ours.
    pub speedup: f64,
    /// TFLOP/s or TB/s.
    pub our_rate: f64,
    pub note: String,
}

pub struct Races {
    criterion: Criterion,
    pub rows: Vec<Row>,
    failed: Vec<String>,
}

impl Races {
    /// Each race takes about `milliseconds` of our time, and as many runs of each peer.
    pub fn new(milliseconds: u64) -> Self {
        let criterion = Criterion::default()
            .sample_size(SAMPLES)
            .nresamples(1001)
            .warm_up_time(Duration::from_millis(milliseconds / 3))
            .measurement_time(Duration::from_millis(milliseconds));
        Self { criterion: criterion.configure_from_args(), rows: Vec::new(), failed: Vec::new() }
    }

    /// Runs a race, unless the command line filters it out. One that fails does not cost the others their results.
    pub fn race<'a>(&mut self, group: &str, case: &str, set_up: impl Fn() -> Heat<'a>) {
        let first = self.rows.len();
        if catch_unwind(AssertUnwindSafe(|| self.run(group, case, set_up))).is_err() {
            self.failed.push(format!("{group}/{case}"));
        }
        for Row { peer, ours_us, peer_us, speedup, our_rate, note, .. } in &self.rows[first..] {
            println!(
                "{group}/{case}: {speedup} of {peer}; {ours_us} us and {peer_us} us; rate {our_rate}; {note}"
            );
        }
    }

    /// A line for a result file, if any race failed.
    pub fn failures(&self) -> String {
        if self.failed.is_empty() {
            String::new()
        } else {
            format!("\nFailed: {}.\n", self.failed.join("; "))
        }
    }

    /// Ends the benchmark, with an error if a race failed.
    pub fn finish(self) {
        assert!(self.failed.is_empty(), "{}", self.failures());
    }

    fn run<'a>(&mut self, group: &str, case: &str, set_up: impl Fn() -> Heat<'a>) {
        let mut heat = None;
        let mut samples = Vec::<Vec<f64>>::new();
        self.criterion.benchmark_group(group).sampling_mode(SamplingMode::Flat).bench_function(
            case,
            |bencher| {
                let Heat { entrants, .. } = heat.get_or_insert_with(&set_up);
                bencher.iter_custom(|runs| {
                    // The order is reversed every other sample, so that nobody always follows the same entrant.
                    let mut times = vec![0.0; entrants.len()];
                    let mut order = (0..entrants.len()).collect::<Vec<_>>();
                    if samples.len() % 2 == 1 {
                        order.reverse();
                    }
                    order.into_iter().for_each(|index| times[index] = entrants[index].1(runs));
                    let ours = Duration::from_secs_f64(times[0] * runs as f64 / 1e6);
                    samples.push(times);
                    ours
                });
            },
        );
        let Some(Heat { entrants, work, note }) = heat else { return };
        let samples = &samples[samples.len().saturating_sub(SAMPLES)..];
        let median =
            |of: &dyn Fn(&Vec<f64>) -> f64| quantile(&samples.iter().map(of).collect::<Vec<_>>(), 0.5);
        let ours_us = median(&|times| times[0]);
        let rounded = |value: f64| (value * 1e3).round() / 1e3;
        self.rows.extend(entrants.iter().enumerate().skip(1).map(|(index, (peer, _))| Row {
            group: group.into(),
            case: case.into(),
            peer: peer.clone(),
            ours_us: rounded(ours_us),
            peer_us: rounded(median(&|times| times[index])),
            speedup: rounded(median(&|times| times[index] / times[0])),
            our_rate: rounded(work / ours_us / 1e6),
            note: note.clone(),
        }));
    }

    /// Prints the tables. With `WARPWEAVE_RESULTS` set, it also writes `NAME.md` and `NAME.csv` in that folder.
    pub fn report(&self, name: &str, preamble: &str) {
        let mut text = format!("# `cargo bench --bench {name}`\n\n{preamble}\n{}", self.failures());
        for rows in self.rows.chunk_by(|a, b| a.group == b.group) {
            write!(text, "\n## {}\n\n", rows[0].group).unwrap();
            text += "| Case | Peer | Ours, us | Peer, us | Speed-up | Our rate | Note |\n| --- | --- | ---: | ---: | ---: | ---: | --- |\n";
            for Row { case, peer, ours_us, peer_us, speedup, our_rate, note, .. } in rows {
                writeln!(text, "| {case} | {peer} | {ours_us:.1} | {peer_us:.1} | {speedup:.3} | {our_rate:.2} | {note} |").unwrap();
            }
            for first in rows.iter().take_while(|row| row.case == rows[0].case) {
                let speedups: Vec<f64> =
                    rows.iter().filter(|row| row.peer == first.peer).map(|row| row.speedup).collect();
                let mean = geometric_mean(&speedups);
                let lowest = quantile(&speedups, 0.0);
                if speedups.len() > 1 {
                    writeln!(text, "\nAgainst {}: geometric mean {mean:.3}, lowest {lowest:.3}.", first.peer)
                        .unwrap();
                }
            }
        }
        println!("\n{text}");
        if let Some(path) = std::env::var_os("WARPWEAVE_RESULTS").filter(|_| !self.rows.is_empty()) {
            let folder = Folder::open(path.as_ref()).unwrap();
            folder.write(&format!("{name}.md"), |file| file.write_all(text.as_bytes())).unwrap();
            folder.write_csv(&format!("{name}.csv"), &self.rows).unwrap();
        }
    }
}
