//! The fused operations, on xformers' four scenarios and on the layers of real models.
//!
//! On one GPU it times each scenario in three set-ups. If every rank can have a GPU, the ranks must be processes, so it
//! calls `runtime fused` to measure the case. With no GPU it also calls that command, which scales the case down.

mod cases;
mod report;
#[path = "../support/mod.rs"]
mod support;

use report::{CaseResult, chart, table};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;
use support::harness::{Comparison, Harness, implementation};
use support::ranks::RankThreads;
use warpweave::cuda::driver::{Properties, cuda_version, gpu_count};
use warpweave::files::Folder;
use warpweave::tools::fused::{Benchmark, FusedCase, Method, SetUp};
use warpweave::tools::statistics::quantile;
use warpweave::{Matrix, MatrixMut, Pass, Ranks, bf16};

fn comparison(case: FusedCase) -> Comparison<'static> {
    let has_experts = case.experts.is_some();
    let gemm_alone = if has_experts { Method::ComputeLowerBound } else { Method::CublasAlone };
    let baseline =
        if case.set_up == SetUp::Pcie && !has_experts { Method::PerShard } else { Method::Unfused };
    let mut methods = match case.set_up {
        SetUp::Ranks => vec![Method::Fused, baseline],
        SetUp::Pcie | SetUp::Modelled => vec![Method::Fused, gemm_alone, Method::CommsLowerBound, baseline],
    };
    if std::env::var_os("WARPWEAVE_SWEEP").is_some() {
        methods.extend([Method::FusedNowait, Method::FusedNowaitNomemcpy]);
    }
    let ranks = Rc::new(RankThreads::start(case.running(), move |rank, server| {
        let benchmark = Benchmark::new(rank, case, u32::MAX)?;
        let with_allclose = false;
        benchmark.check(with_allclose)?;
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
    // For experts, this counts the tokens that a rank with the mean expert load receives.
    let tokens = case.experts.map_or(case.tokens(), |experts| case.rows * experts.top_k);
    let work = 2.0 * (case.running() * case.weights) as f64 * (tokens * case.n * case.k) as f64;
    Comparison {
        implementations: methods.into_iter().zip(std::iter::repeat(ranks)).map(timed).collect(),
        work,
        note: case.to_string(),
    }
}

/// Times a case with `runtime fused`. The label gives the arguments, as in `llama_07B_MHA ag x2`.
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
    CaseResult::new(&rows[0][3], label, Method::CublasAlone, time, |method| {
        Some(time(Method::Fused)? / time(method)?)
    })
}

/// The host's microseconds for one call of `all_gather_linear`, and for one of `linear_reduce_scatter`.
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

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: no other thread has started.
    unsafe { warpweave::launch::reserve_hardware_queues() };
    let gpus = gpu_count().unwrap_or(0);
    let mut harness = Harness::new(90);
    let mut results = Vec::new();
    let needing_more_gpus =
        |set_up| Vec::from_iter(cases::scenarios(set_up).into_iter().filter(|(_, case)| gpus < case.world));
    let groups = [
        ("modelled", needing_more_gpus(SetUp::Modelled)),
        ("pcie", needing_more_gpus(SetUp::Pcie)),
        ("shared", needing_more_gpus(SetUp::Ranks)),
        ("layers, modelled", cases::llama_layers(SetUp::Modelled)),
        ("experts, modelled", cases::experts(SetUp::Modelled)),
        ("experts, pcie", cases::experts(SetUp::Pcie)),
    ];
    if gpus == 0 {
        println!(
            "There is no GPU, so this runs scaled-down cases at 2 ranks on the CPU, and writes no results."
        );
        let on_two_ranks = cases::scenarios(SetUp::Ranks).into_iter().filter(|(_, case)| case.world == 2);
        println!("{}", table(&Vec::from_iter(on_two_ranks.map(|(label, _)| through_the_command(&label, 1)))));
        return Ok(());
    }

    for (group, cases) in &groups {
        cases.iter().for_each(|(label, case)| harness.compare(group, label, || comparison(*case)));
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
        let gemm_alone =
            row(Method::ComputeLowerBound).map_or(Method::CublasAlone, |_| Method::ComputeLowerBound);
        results.push(CaseResult::new(&rows[0].group, &rows[0].case, gemm_alone, time, |method| {
            row(method).map(|row| 1.0 / row.speedup)
        }));
    }
    let on_own_gpus = cases::scenarios(SetUp::Ranks).into_iter().filter(|(_, case)| gpus >= case.world);
    results.extend(on_own_gpus.map(|(label, _)| through_the_command(&label, 5)));

    let [gather, scatter] = host_cost()?;
    let text = format!(
        "# `cargo bench --bench fused_ag_linear`\n\n{} x {}; driver for CUDA {}; Warpweave {}.\n\n\
        Times are microseconds, and ratios are the fused time over the other: medians of 10 interleaved samples on normal \
        random data, after the results were checked.\nThe lower bound is the larger of the GEMM alone and the transfer alone. \
        That GEMM is cuBLAS's, or for experts our grouped one. \
        In the modelled set-up the transfer's time is modelled, at 370 GB/s and with a latency of 2 us.\n\n\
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
    let has_every_case = groups
        .iter()
        .flat_map(|(group, cases)| cases.iter().map(move |(label, _)| (group, label)))
        .all(|(group, label)| results.iter().any(|result| result.set_up == *group && result.case == *label));
    let path =
        std::env::var_os("WARPWEAVE_RESULTS").map(PathBuf::from).or(has_every_case.then(|| "results".into()));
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
