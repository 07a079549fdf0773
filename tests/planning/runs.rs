//! Plans against runs of the same recipes.

use crate::ranks::{PEER, job, turn};
use crate::support::recipe;
use std::collections::BTreeMap;
use warpweave::Result;
use warpweave::backend::{Executor, Rank};
use warpweave::cuda::Gpu;
use warpweave::cudarc::driver::result::mem_get_info;
use warpweave::files::Region;
use warpweave::launch::Backend;
use warpweave::model::{Recipe, StepState, Weight};
use warpweave::program::{Axis, Fused, Op, Operation, Transfer, View, Work};
use warpweave::tools::plan::{Hardware, LayoutPlan};
use warpweave::train::{WeightSource, upload};

/// A rank's calls and bytes in a step, by group and collective.
type TrafficLog = BTreeMap<(String, String), [u64; 2]>;

struct ObservedRun<T> {
    /// By rank.
    logs: Vec<TrafficLog>,
    /// The last step's time, on the slowest rank.
    seconds: f64,
    /// What was sampled after that step, with every rank still loaded.
    sample: T,
}

fn sends(op: &Op) -> &[Transfer<View>] {
    let (Work::Collective(collective) | Work::Fused(Fused { collective, .. })) = &op.work else { return &[] };
    match &collective.operation {
        Operation::Exchange { sends, .. } => sends,
        _ => &[],
    }
}

/// A message's size. A routed one has the rows that the device counted.
fn sent_bytes(send: &Transfer<View>, executor: &mut dyn Executor) -> Result<u64> {
    let data = send.data.mat;
    let rows = match send.extent {
        Some(extent) => bytemuck::pod_read_unaligned::<[u32; 2]>(&executor.read(extent)?)[1].into(),
        None => data.rows,
    };
    Ok(rows * data.cols * data.dtype.bytes())
}

/// How the tokens spread over the experts.
#[derive(Clone, Copy, PartialEq)]
enum Load {
    /// As random routers send them.
    Spread,
    /// The routers are 0, so every token picks the first experts.
    Worst,
}

impl WeightSource for Load {
    fn master(&self, weight: &Weight, region: Region) -> Result<Vec<f32>> {
        let is_zero = *self == Self::Worst && weight.name.ends_with("router.weight");
        Ok(if is_zero { vec![0.0; region.elements()] } else { weight.initial(region) })
    }
}

/// Runs two steps and logs the second.
fn observe<T: Send>(
    backend: Backend,
    recipe: &Recipe,
    load: Load,
    sample: impl Fn() -> T + Sync,
) -> ObservedRun<T> {
    let body = |rank: &dyn Rank| {
        let mut lowered = recipe.lower(rank.rank());
        let program = &mut lowered.program;
        for extent in program.routines[0].ops.iter().flat_map(sends).filter_map(|send| send.extent) {
            program.buffers[extent.buffer].persistent = true;
        }
        let timed = Vec::from_iter(
            (0..program.main().ops.len()).filter(|&op| program.main().ops[op].collective().is_some()),
        );
        let mut executor = rank.load(program, &timed)?;
        let mut steps = Vec::new();
        let mut log = TrafficLog::new();
        upload(&mut *executor, &lowered.parameters, &load)?;
        rank.barrier()?;
        executor.run(2, &mut |step| steps.push(step))?;
        assert!(StepState::of(&steps[1].metrics) == StepState::Running, "{:?}", steps[1].metrics);

        let ended = timed.iter().zip(&steps[1].op_ends_us).filter(|(_, end)| **end > 0.0);
        for op in ended.map(|(&op, _)| &program.main().ops[op]) {
            let collective = op.collective().unwrap();
            let messages: Vec<u64> =
                sends(op).iter().map(|send| sent_bytes(send, &mut *executor)).collect::<Result<_>>()?;
            let (name, calls, bytes) = match collective.operation {
                Operation::Exchange { .. } if collective.group.axis == Axis::Pp => {
                    ("Send", messages.len() as u64, messages.iter().sum())
                }
                Operation::Exchange { .. } => ("AllToAll", 1, messages.iter().sum()),
                _ => (collective.name(), 1, collective.payload_bytes()),
            };
            let row = log.entry((collective.group.axis.name().into(), name.into())).or_default();
            *row = [row[0] + calls, row[1] + bytes];
        }
        let (logs, times): (_, Vec<f64>) =
            rank.all_gather_value(&(log, steps[1].device_us))?.into_iter().unzip();
        let observed =
            ObservedRun { logs, seconds: times.into_iter().fold(0.0, f64::max) / 1e6, sample: sample() };
        rank.barrier().map(|()| observed)
    };
    job(backend, recipe.mesh().world()).run(body).unwrap().unwrap()
}

/// What a plan says that each stage's first rank sends.
fn planned(plan: &LayoutPlan, load: Load) -> Vec<TrafficLog> {
    let logs = plan.stages.iter().map(|kind| {
        let rows = kind.traffic.iter().map(|row| {
            let bytes = if load == Load::Worst { row.worst_bytes } else { row.bytes };
            ((row.group.into(), row.collective.into()), [row.calls, bytes])
        });
        rows.collect()
    });
    logs.collect()
}

/// What each stage's first rank logged. Under a spread load, an all-to-all's bytes are averaged over the expert group,
/// because that mean equals the plan's figure for balanced experts whatever the routing.
fn logged(recipe: &Recipe, logs: &[TrafficLog], load: Load) -> Vec<TrafficLog> {
    let mesh = recipe.mesh();
    let of_stage = |stage: usize| {
        let mut log = logs[stage * mesh.tp].clone();
        let group = mesh.group(Axis::Ep, stage * mesh.tp);
        for (key, [_, bytes]) in log.iter_mut().filter(|(key, _)| key.1 == "AllToAll" && load == Load::Spread)
        {
            *bytes = (0..group.size).map(|member| logs[group.rank(member)][key][1]).sum::<u64>()
                / group.size as u64;
        }
        log
    };
    (0..mesh.pp).map(of_stage).collect()
}

fn traffic_is_exact_on_the_cpu(flags: &str, load: Load) {
    let recipe = recipe(&format!("--layers 4 --d-model 16 --hidden 48 --lr 0 --model {flags}"));
    let plan = LayoutPlan::new(&recipe, &Hardware::h100(recipe.dtype)).unwrap();
    let logs = observe(Backend::Cpu, &recipe, load, || ()).logs;
    assert!(!logs[0].is_empty());
    assert_eq!(planned(&plan, load), logged(&recipe, &logs, load), "{flags}");
}

#[test]
fn planned_traffic_is_what_a_run_sends() {
    for flags in [
        "mlp --tp 2 --dp 2 --batch 37",
        "swiglu --tp 3 --sp --batch 50 --microbatches 2",
        "swiglu --tp 2 --sp --pp 2 --dp 2 --microbatches 4 --dtype bf16",
        "swiglu --tp 2 --sp --dp 3 --shard-optimizer --recompute selective --dtype bf16",
        "moe --dp 4 --ep 2 --experts 4 --shard-optimizer --recompute full",
        "mlp --pp 4 --microbatches 3 --schedule gpipe",
        "swiglu --pp 2 --microbatches 4 --schedule interleaved",
        "moe --dp 4 --ep 4 --experts 8 --top-k 3",
        "moe --tp 2 --dp 4 --ep 2 --experts 4 --microbatches 2 --dtype bf16",
    ] {
        traffic_is_exact_on_the_cpu(flags, Load::Spread);
    }
}

#[test]
fn the_worst_case_is_what_a_rank_sends_when_every_token_picks_its_experts() {
    for flags in ["moe --dp 4 --ep 4 --experts 8 --top-k 3", "moe --pp 2 --dp 2 --ep 2 --batch 37 --top-k 1"]
    {
        traffic_is_exact_on_the_cpu(flags, Load::Worst);
    }
}

/// Layouts whose memory is nearly all activations, so the host has few weights to initialise.
const LARGE: [&str; 5] = [
    "swiglu --hidden 4096 --batch 262144",
    "swiglu --hidden 4096 --batch 262144 --tp 4 --sp",
    "mlp --hidden 4096 --batch 262144 --tp 2 --dp 2",
    "swiglu --hidden 4096 --batch 524288 --pp 2 --dp 2 --microbatches 4",
    "moe --hidden 1024 --batch 131072 --experts 4 --dp 4 --ep 4",
];

/// The hardware of one of several ranks that share an H100. They divide its FLOP/s and its memory bandwidth, and a
/// message costs one read and one write of that memory.
pub fn part_of_an_h100(recipe: &Recipe) -> Hardware {
    let h100 = Hardware::h100(recipe.dtype);
    let ranks = recipe.mesh().world() as f64;
    Hardware {
        flops_per_second: h100.flops_per_second / ranks,
        memory_bytes_per_second: h100.memory_bytes_per_second / ranks,
        link_bytes_per_second: h100.memory_bytes_per_second / ranks / 2.0,
        ..h100
    }
}

fn large(flags: &str) -> Recipe {
    recipe(&format!("--layers 2 --d-model 1024 --dtype bf16 --optimizer sgd --model {flags}"))
}

/// The bytes that all ranks allocate. The allowance for NCCL and the CUDA context is left out: ranks that are threads
/// use no NCCL, and their context exists before they start.
pub fn allocated(plan: &LayoutPlan) -> u64 {
    let each = plan.stages.iter().map(|kind| kind.memory.peak_bytes - kind.memory.allowance_bytes);
    each.sum::<u64>() * (plan.world / plan.stages.len()) as u64
}

#[test]
fn the_layouts_for_the_gpu_take_8_to_60_gb() {
    for flags in LARGE {
        let recipe = large(flags);
        let bytes = allocated(&LayoutPlan::new(&recipe, &Hardware::h100(recipe.dtype)).unwrap());
        assert!((8e9..60e9).contains(&(bytes as f64)), "{flags}: {bytes}");
    }
}

#[test]
#[ignore = "needs a GPU of 80 GB"]
fn five_large_layouts_have_the_planned_traffic_and_memory() {
    let _turn = turn(PEER);
    let _context = Gpu::open(0).unwrap();
    let used = || mem_get_info().map(|(free, total)| (total - free) as f64 / 1e9).unwrap();
    println!("{:.2} GB are in use with a context and no rank", used());
    println!("planned GB  observed GB   error  modelled ms  measured ms   error  traffic  layout");
    let holds = LARGE.map(|flags| {
        let recipe = large(flags);
        let plan = LayoutPlan::new(&recipe, &part_of_an_h100(&recipe)).unwrap();
        let before = used();
        let ObservedRun { logs, seconds, sample } = observe(PEER, &recipe, Load::Spread, used);
        let bytes = allocated(&plan) as f64 / 1e9;
        let observed = sample - before;
        let modelled = 1e3 * plan.modelled_step_seconds;
        let measured = 1e3 * seconds;
        let [memory, time] = [bytes / observed, modelled / measured].map(|ratio| 100.0 * (ratio - 1.0));
        let exact = planned(&plan, Load::Spread) == logged(&recipe, &logs, Load::Spread);
        let traffic = if exact { "exact" } else { "WRONG" };
        println!(
            "{bytes:>10.2} {observed:>12.2} {memory:>+6.1}% {modelled:>12.1} {measured:>12.1} {time:>+6.1}% {traffic:>8}  {flags}"
        );
        exact && observed > 8.0 && memory.abs() <= 5.0
    });
    assert_eq!(holds, [true; 5]);
}
