//! Times us and our baselines under criterion. Each sample times all of them, so all see the same temperature and clocks.

use criterion::{Criterion, SamplingMode};
use regex::Regex;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use warpweave::files::Folder;
use warpweave::tools::statistics::{geometric_mean, quantile};

const SAMPLES: usize = 10;

/// Our implementation or a baseline: its name, and a function that runs it a given number of times and returns the
/// microseconds of one run.
pub type Implementation<'a> = (String, Box<dyn FnMut(u64) -> f64 + 'a>);

pub fn implementation<'a>(name: impl Into<String>, time: impl FnMut(u64) -> f64 + 'a) -> Implementation<'a> {
    (name.into(), Box::new(time))
}

/// One case, ready to time, whose results have been checked. The first implementation is ours.
pub struct Comparison<'a> {
    pub implementations: Vec<Implementation<'a>>,
    /// What one run does: floating-point operations, or bytes.
    pub work: f64,
    pub note: String,
}

/// Our time against one baseline's. It is a row of the CSV file.
#[derive(serde::Serialize)]
pub struct ResultRow {
    pub group: String,
    pub case: String,
    #[serde(rename = "peer")]
    pub baseline: String,
    pub ours_us: f64,
    #[serde(rename = "peer_us")]
    pub baseline_us: f64,
    /// The median over the samples of the baseline's time over ours.
    pub speedup: f64,
    /// Our throughput, in TFLOP/s or TB/s.
    #[serde(rename = "our_rate")]
    pub throughput: f64,
    pub note: String,
}

impl ResultRow {
    /// A row with no note. Each sample is our microseconds and the baseline's, for `work`.
    pub fn new([group, case, baseline]: [&str; 3], samples: &[[f64; 2]], work: f64) -> Self {
        let median = |of: fn(&[f64; 2]) -> f64| quantile(&samples.iter().map(of).collect::<Vec<_>>(), 0.5);
        let rounded = |value: f64| (value * 1e3).round() / 1e3;
        let ours_us = median(|times| times[0]);
        Self {
            group: group.into(),
            case: case.into(),
            baseline: baseline.into(),
            ours_us: rounded(ours_us),
            baseline_us: rounded(median(|times| times[1])),
            speedup: rounded(median(|times| times[1] / times[0])),
            throughput: rounded(work / ours_us / 1e6),
            note: String::new(),
        }
    }
}

pub struct Harness {
    criterion: Criterion,
    pub rows: Vec<ResultRow>,
    failed: Vec<String>,
}

impl Harness {
    /// Each case runs our implementation for about `milliseconds`, and each baseline the same number of times.
    pub fn new(milliseconds: u64) -> Self {
        let criterion = Criterion::default()
            .sample_size(SAMPLES)
            .nresamples(1001)
            .warm_up_time(Duration::from_millis(milliseconds / 3))
            .measurement_time(Duration::from_millis(milliseconds));
        Self { criterion: criterion.configure_from_args(), rows: Vec::new(), failed: Vec::new() }
    }

    /// Times a case, unless the command line filters it out. If it fails, the other cases still run and are reported.
    pub fn compare<'a>(&mut self, group: &str, case: &str, set_up: impl Fn() -> Comparison<'a>) {
        self.record(group, case, |harness| harness.run(group, case, set_up));
    }

    /// Whether the command line's filter selects a case. This lets slow set-up, such as compiling a baseline, start
    /// early.
    pub fn selects(&self, group: &str, case: &str) -> bool {
        let arguments: Vec<String> = std::env::args().collect();
        // Criterion does not expose its filter, which is the argument that is neither a flag nor a flag's value.
        let is_filter = |pair: &&[String]| {
            !pair[1].starts_with('-')
                && (!pair[0].starts_with('-') || ["--bench", "--exact"].contains(&&*pair[0]))
        };
        let filter = arguments.windows(2).find(is_filter).map_or("", |pair| &pair[1]);
        let name = format!("{group}/{case}");
        let matches = name == filter || Regex::new(filter).is_ok_and(|filter| filter.is_match(&name));
        matches && !arguments.iter().any(|argument| argument == "--list")
    }

    /// Prints the rows that `measure` adds, or notes that it failed.
    pub fn record(&mut self, group: &str, case: &str, measure: impl FnOnce(&mut Self)) {
        let first = self.rows.len();
        if catch_unwind(AssertUnwindSafe(|| measure(self))).is_err() {
            self.failed.push(format!("{group}/{case}"));
        }
        for ResultRow { baseline, ours_us, baseline_us, speedup, throughput, note, .. } in &self.rows[first..]
        {
            println!(
                "{group}/{case}: {speedup} of {baseline}; {ours_us} us and {baseline_us} us; throughput {throughput}; {note}"
            );
        }
    }

    /// A line for a result file, if any case failed.
    pub fn failures(&self) -> String {
        if self.failed.is_empty() {
            String::new()
        } else {
            format!("\nFailed: {}.\n", self.failed.join("; "))
        }
    }

    /// Ends the benchmark, with an error if a case failed.
    pub fn finish(self) {
        assert!(self.failed.is_empty(), "{}", self.failures());
    }

    fn run<'a>(&mut self, group: &str, case: &str, set_up: impl Fn() -> Comparison<'a>) {
        let mut comparison = None;
        let mut samples = Vec::<Vec<f64>>::new();
        self.criterion.benchmark_group(group).sampling_mode(SamplingMode::Flat).bench_function(
            case,
            |bencher| {
                let Comparison { implementations, .. } = comparison.get_or_insert_with(&set_up);
                bencher.iter_custom(|runs| {
                    // The order is reversed every other sample, so that no implementation always follows the same one.
                    let mut times = vec![0.0; implementations.len()];
                    let mut order = (0..implementations.len()).collect::<Vec<_>>();
                    if samples.len() % 2 == 1 {
                        order.reverse();
                    }
                    order.into_iter().for_each(|index| times[index] = implementations[index].1(runs));
                    let ours = Duration::from_secs_f64(times[0] * runs as f64 / 1e6);
                    samples.push(times);
                    ours
                });
            },
        );
        let Some(Comparison { implementations, work, note }) = comparison else { return };
        let samples = &samples[samples.len().saturating_sub(SAMPLES)..];
        self.rows.extend(implementations.iter().enumerate().skip(1).map(|(index, (baseline, _))| {
            let pairs: Vec<[f64; 2]> = samples.iter().map(|times| [times[0], times[index]]).collect();
            ResultRow { note: note.clone(), ..ResultRow::new([group, case, baseline], &pairs, work) }
        }));
    }

    /// Prints the tables. With `WARPWEAVE_RESULTS` set, it also writes `NAME.md` and `NAME.csv` in that folder.
    pub fn report(&self, name: &str, preamble: &str) {
        let mut text = format!("# `cargo bench --bench {name}`\n\n{preamble}\n{}", self.failures());
        for rows in self.rows.chunk_by(|a, b| a.group == b.group) {
            write!(text, "\n## {}\n\n", rows[0].group).unwrap();
            text += "| Case | Baseline | Ours, us | Baseline, us | Speed-up | Our throughput | Note |\n| --- | --- | ---: | ---: | ---: | ---: | --- |\n";
            for ResultRow { case, baseline, ours_us, baseline_us, speedup, throughput, note, .. } in rows {
                writeln!(text, "| {case} | {baseline} | {ours_us:.1} | {baseline_us:.1} | {speedup:.3} | {throughput:.2} | {note} |").unwrap();
            }
            for first in rows.iter().take_while(|row| row.case == rows[0].case) {
                let speedups: Vec<f64> =
                    rows.iter().filter(|row| row.baseline == first.baseline).map(|row| row.speedup).collect();
                let mean = geometric_mean(&speedups);
                let lowest = quantile(&speedups, 0.0);
                if speedups.len() > 1 {
                    writeln!(
                        text,
                        "\nAgainst {}: geometric mean {mean:.3}, lowest {lowest:.3}.",
                        first.baseline
                    )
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
