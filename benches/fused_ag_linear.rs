//! All-gather + linear and linear + reduce-scatter, on xformers' four scenarios at 2, 4 and 8 ranks.
//!
//! On one GPU it times each case in three set-ups. If every rank can have a GPU, the ranks must be processes, so it
//! calls `runtime fused` to measure the case. With no GPU it also calls that command, which scales the case down.

mod support;

use clap::ValueEnum;
use plotters::prelude::*;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;
use support::harness::{Comparison, Harness, implementation};
use support::ranks::RankThreads;
use warpweave::cuda::driver::{Properties, cuda_version, gpu_count};
use warpweave::files::Folder;
use warpweave::tools::fused::{Benchmark, FusedCase, FusedStep, Method, Scenario, SetUp};
use warpweave::tools::spelled;
use warpweave::tools::statistics::{geometric_mean, quantile};
use warpweave::{Matrix, MatrixMut, Pass, Ranks, bf16};

const WORLDS: [usize; 3] = [2, 4, 8];

/// A case's times in microseconds, and the fused time divided by the others.
#[derive(serde::Serialize)]
struct CaseResult {
    set_up: String,
    case: String,
    fused_us: f64,
    cublas_alone_us: Option<f64>,
    transfer_alone_us: Option<f64>,
    per_shard_us: Option<f64>,
    unfused_us: Option<f64>,
    #[serde(rename = "over_floor")]
    over_lower_bound: Option<f64>,
    over_per_shard: Option<f64>,
    over_unfused: Option<f64>,
}

impl CaseResult {
    /// `time` gives a method's time, and `ratio` the fused time over it.
    fn new(
        set_up: &str,
        case: &str,
        time: impl Fn(Method) -> Option<f64>,
        ratio: impl Fn(Method) -> Option<f64>,
    ) -> Self {
        Self {
            set_up: set_up.into(),
            case: case.into(),
            fused_us: time(Method::Fused).unwrap(),
            cublas_alone_us: time(Method::CublasAlone),
            transfer_alone_us: time(Method::CommsLowerBound),
            per_shard_us: time(Method::PerShard),
            unfused_us: time(Method::Unfused),
            over_lower_bound: ratio(Method::CublasAlone)
                .zip(ratio(Method::CommsLowerBound))
                .map(|(a, b)| a.min(b)),
            over_per_shard: ratio(Method::PerShard),
            over_unfused: ratio(Method::Unfused),
        }
    }

    /// The ratio that its set-up is judged by.
    fn headline(&self) -> f64 {
        self.over_lower_bound.or(self.over_unfused).unwrap_or(f64::NAN)
    }
}

fn comparison(case: FusedCase) -> Comparison<'static> {
    let mut methods = match case.set_up {
        SetUp::Ranks => vec![Method::Fused, Method::Unfused],
        SetUp::Pcie => vec![Method::Fused, Method::CublasAlone, Method::CommsLowerBound, Method::PerShard],
        SetUp::Modelled => vec![Method::Fused, Method::CublasAlone, Method::CommsLowerBound],
    };
    if std::env::var_os("WARPWEAVE_SWEEP").is_some() {
        methods.extend([Method::FusedNowait, Method::FusedNowaitNomemcpy]);
    }
    let ranks = Rc::new(RankThreads::start(case.running(), move |rank, server| {
        let benchmark = Benchmark::new(rank, case, u32::MAX)?;
        benchmark.check(false)?;
        server.serve(rank, |method, times| match benchmark.why_skipped(Method::ALL[method].0) {
            Some(_) => Ok(f64::NAN),
            None => benchmark.time(Method::ALL[method].0, 1, times as u32),
        })
    }));
    // A method that cannot run here answers with NaN.
    methods.retain(|&method| ranks.time(method as usize, 1) > 0.0);
    let timed = |(method, ranks): (Method, Rc<RankThreads>)| {
        implementation(method.name(), move |times| ranks.time(method as usize, times.max(3)))
    };
    let work =
        2.0 * (case.running() * case.world * case.weights) as f64 * (case.rows * case.n * case.k) as f64;
    Comparison {
        implementations: methods.into_iter().zip(std::iter::repeat(ranks)).map(timed).collect(),
        work,
        note: case.to_string(),
    }
}

fn through_the_command(label: &str, rounds: u32) -> CaseResult {
    let folder = tempfile::tempdir().unwrap();
    let bundled = std::env::current_exe().unwrap().with_file_name("runtime");
    let mut command = std::process::Command::new(if bundled.exists() {
        bundled
    } else {
        env!("CARGO_BIN_EXE_runtime").into()
    });
    let (case, world) = label.rsplit_once(" x").unwrap();
    let flags = format!(
        "fused {case} --world-size {world} --num-rounds {rounds} --num-warmup-iters 1 --num-bench-iters {} --output-dir",
        2 * rounds
    );
    assert!(command.args(flags.split(' ')).arg(folder.path()).status().unwrap().success());
    let rows: Vec<csv::StringRecord> = csv::Reader::from_path(folder.path().join("fused.csv"))
        .unwrap()
        .records()
        .map(Result::unwrap)
        .collect();
    let time = |method: Method| rows[method as usize][5].parse::<f64>().ok().map(|ms| 1e3 * ms);
    CaseResult::new(&rows[0][3], label, time, |method| Some(time(Method::Fused)? / time(method)?))
}

/// What a call of the public API costs the host, in microseconds.
fn host_cost() -> warpweave::Result<[f64; 2]> {
    let costs = Ranks::new(1).run(|rank| {
        let fused = rank.fused(512, 512)?;
        let zeros = || rank.stream().alloc_zeros::<bf16>(512 * 512);
        let x = zeros()?;
        let mut y = zeros()?;
        let mut gathered = zeros()?;
        let mut times = [Vec::new(), Vec::new()];
        for call in 0..400 {
            let start = Instant::now();
            let x = Matrix::new(&x, 512, 512)?;
            let y = MatrixMut::new(&mut y, 512, 512)?;
            match call % 2 {
                0 => fused.all_gather_linear(
                    Pass::Forward,
                    &[512],
                    x,
                    MatrixMut::new(&mut gathered, 512, 512)?,
                    [(x, y.into())],
                )?,
                _ => fused.linear_reduce_scatter(Pass::Forward, &[512], x, x, y)?,
            }
            times[call % 2].push(start.elapsed().as_secs_f64() * 1e6);
        }
        Ok(times.map(|times| quantile(&times, 0.5)))
    })?;
    Ok(costs.unwrap())
}

fn table(results: &[CaseResult]) -> String {
    let mut text = String::new();
    let cell =
        |value: Option<f64>, digits: usize| value.map_or(String::new(), |value| format!("{value:.digits$}"));
    for results in results.chunk_by(|a, b| a.set_up == b.set_up) {
        text += &format!(
            "\n## {}\n\n| Set-up | Case | Fused | cuBLAS alone | Transfer alone | Per shard | Unfused |",
            results[0].set_up
        );
        text += " Over lower bound | Over per shard | Over unfused |\n| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |\n";
        let ratios =
            |result: &CaseResult| [result.over_lower_bound, result.over_per_shard, result.over_unfused];
        for result in results {
            let times = [
                Some(result.fused_us),
                result.cublas_alone_us,
                result.transfer_alone_us,
                result.per_shard_us,
                result.unfused_us,
            ];
            let times = times.map(|time| cell(time, 0)).join(" | ");
            let ratios = ratios(result).map(|ratio| cell(ratio, 3)).join(" | ");
            writeln!(text, "| {} | {} | {times} | {ratios} |", result.set_up, result.case).unwrap();
        }
        for (column, what) in
            ["the lower bound", "the per-shard schedule", "the unfused form"].into_iter().enumerate()
        {
            let values: Vec<f64> = results.iter().filter_map(|result| ratios(result)[column]).collect();
            if !values.is_empty() {
                writeln!(
                    text,
                    "\nOver {what}: geometric mean {:.3}, highest {:.3}.",
                    geometric_mean(&values),
                    quantile(&values, 1.0)
                )
                .unwrap();
            }
        }
    }
    text
}

/// A panel for each set-up, with a dot for each case.
fn chart(results: &[CaseResult], path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let panels: Vec<&[CaseResult]> = results.chunk_by(|a, b| a.set_up == b.set_up).collect();
    let page = SVGBackend::new(path, (430 * panels.len() as u32, 560)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, results) in page.split_evenly((1, panels.len())).iter().zip(panels) {
        let ratios: Vec<f64> = results.iter().map(CaseResult::headline).collect();
        let across = quantile(&ratios, 0.0).min(1.0) - 0.03..quantile(&ratios, 1.0).max(1.0) + 0.03;
        let last = results.len() as i32 - 1;
        let mut builder = ChartBuilder::on(area);
        builder
            .caption(&results[0].set_up, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(150);
        let mut panel = builder.build_cartesian_2d(across, -1..last + 1)?;
        let label = |row: &i32| {
            results.get((last - row) as usize).map_or(String::new(), |result| result.case.clone())
        };
        let against = if results[0].over_lower_bound.is_some() {
            "fused time over the lower bound"
        } else {
            "fused time over the unfused"
        };
        panel
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .y_labels(results.len() + 2)
            .y_label_formatter(&label)
            .x_desc(against)
            .draw()?;
        panel.draw_series([PathElement::new([(1.0, -1), (1.0, last + 1)], BLACK)])?;
        panel.draw_series(
            (0..)
                .zip(ratios)
                .map(|(row, ratio)| Circle::new((ratio, last - row), 4, RGBColor(31, 95, 170).filled())),
        )?;
    }
    Ok(page.present()?)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: no other thread has started.
    unsafe { warpweave::launch::reserve_hardware_queues() };
    let gpus = gpu_count().unwrap_or(0);
    let mut harness = Harness::new(90);
    let mut results = Vec::new();
    let ends = |&scenario| [(scenario, FusedStep::Ag), (scenario, FusedStep::Rs)];
    let cases = || {
        WORLDS.into_iter().flat_map(move |world| {
            Scenario::value_variants().iter().flat_map(ends).map(move |case| (case, world))
        })
    };
    let label = |(scenario, step), world| format!("{} {} x{world}", spelled(scenario), spelled(step));
    if gpus == 0 {
        println!(
            "There is no GPU, so this runs scaled-down cases at 2 ranks on the CPU, and writes no results."
        );
        println!(
            "{}",
            table(
                &cases()
                    .take(8)
                    .map(|(case, world)| through_the_command(&label(case, world), 1))
                    .collect::<Vec<_>>()
            )
        );
        return Ok(());
    }

    for (set_up, group) in [(SetUp::Modelled, "modelled"), (SetUp::Pcie, "pcie"), (SetUp::Ranks, "shared")] {
        for (case @ (scenario, step), world) in cases().filter(|&(_, world)| gpus < world) {
            harness.compare(group, &label(case, world), || {
                comparison(FusedCase::new(scenario, step, set_up, world).unwrap())
            });
        }
    }
    for rows in harness.rows.chunk_by(|a, b| (&a.group, &a.case) == (&b.group, &b.case)) {
        let row = |method: Method| rows.iter().find(|row| row.baseline == method.name());
        let time = |method| {
            if method == Method::Fused {
                Some(rows[0].ours_us)
            } else {
                row(method).map(|row| row.baseline_us)
            }
        };
        results.push(CaseResult::new(&rows[0].group, &rows[0].case, time, |method| {
            row(method).map(|row| 1.0 / row.speedup)
        }));
    }
    results.extend(
        cases()
            .filter(|&(_, world)| gpus >= world)
            .map(|(case, world)| through_the_command(&label(case, world), 5)),
    );

    let [gather, scatter] = host_cost()?;
    let text = format!(
        "# `cargo bench --bench fused_ag_linear`\n\n{} x {}; driver for CUDA {}; Warpweave {}.\n\n\
        Times are microseconds, and ratios are the fused time over the other: medians of 10 interleaved samples on normal \
        random data, after the results were checked.\nThe lower bound is the larger of cuBLAS alone and the transfer alone. \
        In the modelled set-up the transfer's time is modelled, at 370 GB/s.\n\n\
        A call costs the host {gather:.1} us (all-gather) or {scatter:.1} us (reduce-scatter), the median of 200.\n{}{}",
        gpus,
        Properties::of(0)?.name,
        cuda_version()?,
        env!("CARGO_PKG_VERSION"),
        harness.failures(),
        table(&results)
    );
    println!("\n{text}");
    if std::env::var_os("WARPWEAVE_SWEEP").is_some() {
        harness.report("fused_methods", "");
    }
    // A run of some of the cases does not replace the table of all.
    let whole = cases().all(|(case, world)| results.iter().any(|result| result.case == label(case, world)));
    let path = std::env::var_os("WARPWEAVE_RESULTS").map(PathBuf::from).or(whole.then(|| "results".into()));
    if let Some(path) = path.filter(|_| !results.is_empty()) {
        let folder = Folder::open(&path)?;
        folder.write("fused_ag_linear.md", |file| {
            writeln!(file, "{text}\n![The ratios](fused_ag_linear.svg)")
        })?;
        folder.write_csv("fused_ag_linear.csv", &results)?;
        chart(&results, &path.join("fused_ag_linear.svg"))?;
    }
    harness.finish();
    Ok(())
}
