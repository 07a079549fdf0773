//! `runtime fused`.

use super::fused_shape::{ShapeFlags, ShapeSource};
use super::progress::TransientBar;
use super::unused::note_unused;
use super::{PlacementFlags, launched_or, say};
use crate::Result;
use crate::error::require;
use crate::files::Folder;
use crate::launch::{Backend, Placement};
use crate::tools::fused::{FusedCase, FusedStep, Measured, Method, Rounds, SetUp, measure};
use crate::tools::spelled;
use clap::{Args, ValueEnum, value_parser};
use serde::Serialize;
use serde_json::json;
use std::path::PathBuf;

#[derive(Clone, Copy, ValueEnum)]
enum FusedDType {
    #[value(alias = "bf16")]
    Bfloat16,
}

/// Time a GEMM and the collective next to it, fused and not
#[derive(Args)]
pub struct FusedFlags {
    /// One of xformers' four scenarios, a block of your model, or sizes from flags
    #[arg(value_enum)]
    scenario: ShapeSource,
    /// The fused operation
    #[arg(value_enum)]
    step: FusedStep,
    /// The number of ranks. Under a launcher, the default is the number that it started
    #[arg(long, visible_aliases = ["tp", "ep"], default_value_t = launched_or(8))]
    world_size: usize,
    #[arg(long, value_enum, default_value = "bfloat16")]
    dtype: FusedDType,
    /// Times that each method is measured, in shuffled order
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=10_000))]
    num_rounds: u32,
    /// Warm-up iterations before each measurement
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(..=10_000))]
    num_warmup_iters: u32,
    /// Iterations in each measurement
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=10_000))]
    num_bench_iters: u32,
    /// Write a Chrome trace of the rounds, fusion_trace_RANK.json
    #[arg(long)]
    profile: bool,
    /// Whether the other ranks really run, or are simulated
    #[arg(long, value_enum, default_value = "ranks")]
    set_up: SetUp,
    /// Write fused.csv here. Traces go here too, instead of to the current folder
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

/// A row of `fused.csv`.
#[derive(Serialize)]
struct MethodRow<'a> {
    scenario: String,
    step: String,
    world_size: usize,
    set_up: String,
    method: &'static str,
    mean_ms: Option<f64>,
    stdev_ms: Option<f64>,
    /// The fraction of the communication that it hid, where the times are meaningful.
    hidden: Option<f64>,
    note: String,
    device: &'a str,
    transport: &'static str,
    times_meaningful: u8,
    /// This column and those after it give the sizes that actually ran.
    tokens: u64,
    in_features: u64,
    out_features: u64,
    weights: usize,
    experts: Option<u64>,
    top_k: Option<u64>,
    skewed: Option<u8>,
}

impl FusedFlags {
    pub fn run(self) -> Result<()> {
        let asked = self.shape.case(self.scenario, self.step, self.set_up, self.world_size)?;
        let folder = self
            .output_dir
            .clone()
            .or(self.profile.then(|| ".".into()))
            .map(|path| Folder::open(&path))
            .transpose()?;
        let (placement, job) = self.placement.choose(asked.running())?;
        require!(
            self.set_up == SetUp::Ranks || placement.backend == Backend::SharedGpu,
            "--set-up {} needs a GPU and peer memory",
            spelled(self.set_up)
        );
        if self.set_up != SetUp::Ranks {
            note_unused(&["no-peer-memory"], "one rank runs, and its peers are simulated");
        }
        let case = if placement.backend == Backend::Cpu { asked.scaled_for_cpu() } else { asked };
        placement.check_memory(&vec![case.operand_bytes(); case.running()], 0)?;
        let set_up_name = || self.set_up_name(&placement, case != asked);
        if job.is_origin() {
            say(format_args!(
                "running on {}\nset-up: {}\nSizes: {case}\n",
                placement.description,
                set_up_name()
            ));
            if case != asked {
                say(format_args!("On a GPU they would be {asked}.\n"));
            }
        }
        let rounds = Rounds {
            rounds: self.num_rounds,
            warmups: self.num_warmup_iters,
            iterations: self.num_bench_iters,
        };
        let bar = TransientBar::of_batches();
        let measured = measure(&job, case, rounds, &|done, total| bar.show("timing", done, total));
        drop(bar);
        let Some(measured) = measured? else { return Ok(()) };

        print_agreement(&measured);
        if let Some(cause) = why_times_are_meaningless(&placement) {
            say(format_args!("The times are meaningless: {cause}.\n"));
        }
        let rows = self.rows(case, &set_up_name(), &placement, &measured);
        for MethodRow { method, mean_ms, stdev_ms, hidden, note, .. } in &rows {
            let time = mean_ms
                .zip(*stdev_ms)
                .map_or("skipped".into(), |(mean, stdev)| format!("{mean:.4}ms (+/- {stdev:.4})"));
            let hidden = hidden.map_or(String::new(), |fraction| {
                format!(", hid {:.0}% of the communication", 100.0 * fraction)
            });
            say(format_args!("{method} = {time}{hidden}{}{note}\n", if note.is_empty() { "" } else { "; " }));
        }
        let Some(folder) = folder else { return Ok(()) };
        for (rank, samples) in measured.samples.iter().enumerate().filter(|_| self.profile) {
            let events = samples.iter().map(|sample| {
                let name = sample.method.name();
                let duration = sample.each_us * f64::from(rounds.iterations);
                json!({"name": name, "ph": "X", "pid": rank, "tid": 0, "ts": sample.start_us, "dur": duration, "args": {"each_us": sample.each_us}})
            });
            let trace = json!({"traceEvents": events.collect::<Vec<_>>()});
            folder.write(&format!("fusion_trace_{rank}.json"), |file| writeln!(file, "{trace}"))?;
        }
        if self.output_dir.is_some() { folder.write_csv("fused.csv", rows) } else { Ok(()) }
    }

    fn set_up_name(&self, placement: &Placement, is_scaled_down: bool) -> String {
        match (self.set_up, placement.backend) {
            (_, Backend::Cpu) if is_scaled_down => "cpu, scaled down".into(),
            (_, Backend::Cpu) => "cpu".into(),
            (SetUp::Ranks, Backend::Processes { .. }) if placement.times_are_meaningful() => {
                "a GPU each".into()
            }
            (SetUp::Ranks, _) => "shared".into(),
            (other, _) => spelled(other),
        }
    }

    fn rows<'a>(
        &self,
        case: FusedCase,
        set_up: &str,
        placement: &'a Placement,
        measured: &Measured,
    ) -> Vec<MethodRow<'a>> {
        use Method::*;
        let is_meaningful = why_times_are_meaningless(placement).is_none();
        let mean = |method| {
            Some(measured.times_us(method))
                .filter(|times| !times.is_empty())
                .map(|times| times.iter().sum::<f64>() / times.len() as f64)
        };
        let transport =
            if self.set_up == SetUp::Pcie { "the copy engine" } else { placement.backend.transport() };
        let row = |(method, method_name): (Method, &'static str)| {
            let times = measured.times_us(method);
            let us = mean(method);
            let variance = us.map(|us| {
                times.iter().map(|time| (time - us).powi(2)).sum::<f64>() / (times.len() - 1).max(1) as f64
            });
            let bounds = mean(ComputeLowerBound).zip(mean(CommsLowerBound)).filter(|_| {
                is_meaningful && !matches!(method, ComputeLowerBound | CommsLowerBound | CublasAlone)
            });
            let note = match measured.skipped.iter().find(|(other, _)| *other == method) {
                Some((_, why)) => why.clone(),
                None if (method, self.set_up) == (CommsLowerBound, SetUp::Modelled) => "modelled".into(),
                None if (method, self.set_up) == (Unfused, SetUp::Modelled) => {
                    "its transfer is modelled".into()
                }
                None if matches!(
                    method,
                    CommsLowerBound | NcclReference | FusedNccl | PerShard | Unfused
                ) && transport != "nccl" =>
                {
                    format!("over {transport}")
                }
                None => String::new(),
            };
            MethodRow {
                scenario: spelled(self.scenario),
                step: spelled(self.step),
                world_size: self.world_size,
                set_up: set_up.into(),
                method: method_name,
                mean_ms: us.map(|us| us / 1e3),
                stdev_ms: variance.map(|variance| variance.sqrt() / 1e3),
                hidden: us.zip(bounds).map(|(us, (compute, comms))| (compute + comms - us) / comms),
                note,
                device: &placement.device,
                transport: placement.backend.transport(),
                times_meaningful: is_meaningful.into(),
                tokens: case.tokens(),
                in_features: case.k,
                out_features: case.n,
                weights: case.weights,
                experts: case.experts.map(|shape| shape.experts),
                top_k: case.experts.map(|shape| shape.top_k),
                skewed: case.experts.map(|shape| shape.skewed.into()),
            }
        };
        Method::ALL.map(row).into()
    }
}

/// Why a run's times say nothing about overlap, if they do not.
fn why_times_are_meaningless(placement: &Placement) -> Option<&'static str> {
    if placement.backend == Backend::Cpu {
        return Some("a rank on the CPU runs one operation at a time, so nothing overlaps");
    }
    (!placement.times_are_meaningful()).then_some("the ranks' processes took turns on a GPU")
}

/// Prints how the fused result compares with cuBLAS's. If it had differed from the unfused result, the run would
/// already have failed.
fn print_agreement(measured: &Measured) {
    let line = |of: &dyn Fn(&crate::tools::fused::CheckResult) -> Option<String>| {
        measured
            .checks
            .iter()
            .map(|check| of(check).unwrap_or("skipped".into()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let truth = |holds: bool| if holds { "True" } else { "False" }.to_owned();
    say(format_args!(
        "fused:\nAre equal? {}\nAre allclose? {}\nRelative distance from cuBLAS's result: {}\nThe bits are those of the unfused form.\n",
        line(&|check| check.error.map(|error| truth(error == 0.0))),
        line(&|check| check.allclose.map(truth)),
        line(&|check| check.error.map(|error| format!("{error:.1e}"))),
    ));
}
