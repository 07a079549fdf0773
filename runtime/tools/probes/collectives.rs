//! Five experiments on all-reduce, and the contracts that their results must keep.

use super::rig::{Rig, microseconds, room};
use super::{Affinity, Findings, Probe, check_repeats, check_size, numerics};
use crate::Result;
use crate::error::require;
use crate::launch::Job;
use crate::program::DType;
use crate::tools::probes::streams::{Call, Needs, Queue, Queues};
use crate::tools::row::{Row, medians, row};
use std::time::Instant;

const ASYNC_BYTES: [u64; 3] = [4 << 10, 1 << 20, 64 << 20];
const DECOMPOSITION_BYTES: [u64; 3] = [4 << 10, 512 << 10, 64 << 20];
const DECODE_TOKENS: [u64; 4] = [1, 8, 32, 128];
const HIDDEN_SIZE: u64 = 4096;
const IS_THE_SUM: &str = "every element is the sum over the ranks";

/// One experiment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Section {
    /// What the host and the stream each wait for
    Async,
    /// An all-reduce against a reduce-scatter and an all-gather
    Decomposition,
    /// The same bytes in more and more calls
    Fragmentation,
    /// The small all-reduces of one decoded token, launched singly and as a graph
    Decode,
    /// Sums whose f16 result depends on their order
    Numerics,
}

impl Section {
    const ALL: [Self; 5] =
        [Self::Async, Self::Decomposition, Self::Fragmentation, Self::Decode, Self::Numerics];

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The columns that its summary is by, and those that it shows.
    fn summary_columns(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Async => (&["size_bytes"], &["host_enqueue_us", "host_wait_us", "gpu_dependency_us"]),
            Self::Decomposition => (&["size_bytes", "mode"], &["duration_us"]),
            Self::Fragmentation => (&["fragment_count"], &["duration_us", "logical_payload_GBs"]),
            Self::Decode => (&["tokens"], &["per_collective_us", "graph_per_collective_us"]),
            Self::Numerics => (&["scenario", "fp16_result"], &["expected_real_sum", "fp32_result"]),
        }
    }
}

pub struct Collectives {
    pub sections: Vec<Section>,
    pub cycles: u64,
    pub warmups: u64,
    pub decode_collectives: u64,
    pub affinity: Affinity,
    pub fragmentation_mib: u64,
    pub fragment_counts: Vec<u64>,
}

/// What one rank has seen in one section.
pub(super) struct Log {
    section: Section,
    /// The columns that every row starts with.
    prefix: Row,
    rows: Vec<Row>,
    contracts: Vec<Row>,
}

impl Log {
    pub fn row(&mut self, row: Row) {
        self.rows.push(self.prefix.clone().and(row));
    }

    pub fn contract(&mut self, name: String, correct: bool, detail: &str) {
        self.contracts
            .push(self.prefix.clone().and(row! { section: self.section.name(), name, correct, detail }));
    }

    /// A row whose `correct` is also a contract.
    fn sum(&mut self, name: String, row: Row) {
        self.contract(name, row.holds("correct"), IS_THE_SUM);
        self.row(row);
    }
}

impl Collectives {
    fn chosen(&self) -> impl Iterator<Item = Section> {
        Section::ALL.into_iter().filter(|section| self.sections.contains(section))
    }

    /// Each cycle's cases, reversed in every other one, so that none always follows the same neighbour.
    fn alternating<'a, T>(&self, cases: &'a [T]) -> impl Iterator<Item = (u64, &'a T)> + use<'a, T> {
        let place = |cycle: u64, turn: usize| if cycle % 2 == 1 { cases.len() - 1 - turn } else { turn };
        (0..self.cycles)
            .flat_map(move |cycle| (0..cases.len()).map(move |turn| (cycle, &cases[place(cycle, turn)])))
    }

    fn asynchronous<Q: Queues>(&self, rig: &Rig<Q>, log: &mut Log) -> Result<()> {
        let queues = rig.queues;
        for size_bytes in ASYNC_BYTES {
            let [data] = rig.place(DType::F32, [size_bytes / 4]);
            let task = rig.all_reduce(data, data)?;
            rig.run(&vec![&task; self.warmups as usize])?;
            let mut call = Call::new(queues, task)?;
            for cycle in 0..self.cycles {
                rig.fill(data)?;
                rig.align()?;
                queues.record(Queue::COMPUTE, &rig.start)?;
                let called = Instant::now();
                let handle = call.start()?;
                let returned = Instant::now();
                let work_completed_after_return = handle.is_complete()?;
                handle.hold(Queue::COMPUTE)?;
                let waited = Instant::now();
                queues.record(Queue::COMPUTE, &rig.end)?;
                let event_ready_after_wait = queues.has_passed(&rig.end)?;
                queues.block(&rig.end)?;
                let completed = Instant::now();
                let row = row! {
                    size_bytes,
                    cycle,
                    host_enqueue_us: microseconds(called, returned),
                    host_wait_us: microseconds(returned, waited),
                    host_to_gpu_complete_us: microseconds(called, completed),
                    gpu_dependency_us: queues.microseconds(&rig.start, &rig.end)?,
                    work_completed_after_return,
                    event_ready_after_wait,
                    correct: rig.holds_sum(data)?,
                };
                log.sum(format!("size-{size_bytes}-cycle-{cycle}"), row);
            }
        }
        Ok(())
    }

    fn decomposition<Q: Queues>(&self, rig: &Rig<Q>, log: &mut Log) -> Result<()> {
        for size_bytes in DECOMPOSITION_BYTES {
            let length = size_bytes / 4;
            let [direct, input, shard, gathered] =
                rig.place(DType::F32, [length, length, length / rig.world as u64, length]);
            let whole = rig.all_reduce(direct, direct)?;
            let scatter = rig.reduce_scatter(input, shard)?;
            let gather = rig.all_gather(shard, gathered)?;
            rig.fill(input)?;
            rig.run(&[&whole, &scatter, &gather].repeat(self.warmups as usize))?;
            let ways = [("direct", vec![&whole], direct), ("rs_ag", vec![&scatter, &gather], gathered)];
            for (cycle, &(mode, ref tasks, out)) in self.alternating(&ways) {
                if out == direct {
                    rig.fill(direct)?;
                } else {
                    rig.poison(shard)?;
                    rig.poison(gathered)?;
                }
                let row = row! { size_bytes, mode, cycle, duration_us: rig.time(0, tasks)?, correct: rig.holds_sum(out)? };
                log.sum(format!("size-{size_bytes}-{mode}-cycle-{cycle}"), row);
            }
            let equal = rig.are_equal(direct, gathered)?;
            log.contract(format!("size-{size_bytes}-equivalence"), equal, "both ways give the same bits");
        }
        Ok(())
    }

    /// Each call has a fragment of its own, so that one check covers them all.
    fn fragmentation<Q: Queues>(&self, rig: &Rig<Q>, log: &mut Log) -> Result<()> {
        let total_bytes = self.fragmentation_mib << 20;
        let [input, out] = rig.place(DType::F16, [total_bytes / 2; 2]);
        let cut = |&count: &u64| {
            let each = input.cols / count;
            let fragment = |index| {
                rig.all_reduce(input.slice_cols(index * each, each), out.slice_cols(index * each, each))
            };
            (0..count).map(fragment).collect()
        };
        let cuts: Vec<Vec<Q::Task>> = self.fragment_counts.iter().map(cut).collect::<Result<_>>()?;
        rig.fill(input)?;
        rig.run(&cuts.iter().map(|tasks| &tasks[0]).collect::<Vec<_>>())?;
        for (cycle, tasks) in self.alternating(&cuts) {
            rig.poison(out)?;
            let count = tasks.len() as u64;
            let duration_us = rig.time(0, &tasks.iter().collect::<Vec<_>>())?;
            let row = row! {
                total_bytes,
                fragment_count: count,
                fragment_bytes: total_bytes / count,
                cycle,
                duration_us,
                per_collective_us: duration_us / count as f64,
                logical_payload_GBs: total_bytes as f64 / duration_us / 1e3,
                correct: rig.holds_sum(out)?,
            };
            log.sum(format!("count-{count}-cycle-{cycle}"), row);
        }
        Ok(())
    }

    fn decode<Q: Queues>(&self, rig: &Rig<Q>, log: &mut Log) -> Result<()> {
        let collectives = self.decode_collectives as usize;
        let mut cases = Vec::new();
        let [input, out] = rig.place(DType::F16, [DECODE_TOKENS[3] * HIDDEN_SIZE; 2]);
        rig.fill(input)?;
        for tokens in DECODE_TOKENS {
            let [input, out] = [input, out].map(|mat| mat.slice_cols(0, tokens * HIDDEN_SIZE));
            let task = rig.all_reduce(input, out)?;
            rig.run(&[&task])?;
            let graph = rig.queues.graph(&vec![&task; collectives])?;
            rig.run(graph.as_ref().as_slice())?;
            cases.push((tokens, out, task, graph));
        }
        for (cycle, &(tokens, out, ref task, ref graph)) in self.alternating(&cases) {
            let checked = |tasks: &[&Q::Task]| -> Result<(f64, bool)> {
                rig.poison(out)?;
                Ok((rig.time(0, tasks)?, rig.holds_sum(out)?))
            };
            let (duration_us, correct) = checked(&vec![task; collectives])?;
            let (graph_duration_us, graph_correct) =
                graph.as_ref().map_or(Ok((f64::NAN, true)), |graph| checked(&[graph]))?;
            let row = row! {
                tokens,
                hidden_size: HIDDEN_SIZE,
                dtype: "float16",
                message_bytes: out.extent(),
                collectives,
                cycle,
                duration_us,
                per_collective_us: duration_us / collectives as f64,
                correct: correct && graph_correct,
                graph_duration_us,
                graph_per_collective_us: graph_duration_us / collectives as f64,
            };
            log.sum(format!("tokens-{tokens}-cycle-{cycle}"), row);
        }
        Ok(())
    }

    /// The bytes that a section works in.
    fn check(&self, section: Section, world: u64) -> Result<u64> {
        Ok(match section {
            Section::Async => ASYNC_BYTES[2],
            Section::Decomposition => {
                let length = DECOMPOSITION_BYTES[0] / 4;
                require!(
                    length.is_multiple_of(world),
                    "decomposition cannot split {length} elements over {world} ranks"
                );
                3 * DECOMPOSITION_BYTES[2] + DECOMPOSITION_BYTES[2] / world
            }
            Section::Fragmentation => {
                let bytes = check_size("--fragmentation-mib", self.fragmentation_mib, 1 << 20)?;
                for &count in &self.fragment_counts {
                    check_repeats("a count in --fragment-counts", count, 1)?;
                    require!(
                        bytes.is_multiple_of(2 * count),
                        "{bytes} bytes of f16 do not make {count} equal fragments"
                    );
                }
                2 * bytes
            }
            Section::Decode => {
                check_repeats("--decode-collectives", self.decode_collectives, 1)?;
                2 * 2 * DECODE_TOKENS[3] * HIDDEN_SIZE
            }
            Section::Numerics => {
                require!(
                    world == numerics::RANKS as u64,
                    "numerics needs {} ranks, and --world-size is {world}",
                    numerics::RANKS
                );
                numerics::BYTES
            }
        })
    }
}

impl Probe for Collectives {
    fn needs(&self, job: &Job) -> Result<Needs> {
        check_repeats("--cycles", self.cycles, 1)?;
        check_repeats("--warmups", self.warmups, 0)?;
        let larger = |most: u64, section| self.check(section, job.world as u64).map(|bytes| most.max(bytes));
        Ok(Needs { bytes: room(self.chosen().try_fold(0, larger)?), extra_queues: 0 })
    }

    fn measure<Q: Queues>(&self, queues: &Q) -> Result<Findings> {
        let rig = Rig::new(queues)?;
        let mut files = Vec::new();
        let mut contracts = Vec::new();
        let rank = rig.rank;
        self.affinity.pin(rank)?;
        for section in self.chosen() {
            let prefix = row! { rank, world_size: rig.world };
            let mut log = Log { section, prefix, rows: Vec::new(), contracts: Vec::new() };
            match section {
                Section::Async => self.asynchronous(&rig, &mut log),
                Section::Decomposition => self.decomposition(&rig, &mut log),
                Section::Fragmentation => self.fragmentation(&rig, &mut log),
                Section::Decode => self.decode(&rig, &mut log),
                Section::Numerics => numerics::measure(&rig, &mut log),
            }
            .map_err(|error| error.within(section.name()))?;
            files.push((format!("rank{rank}_{}.csv", section.name()), log.rows));
            contracts.extend(log.contracts);
        }
        files.push((format!("rank{rank}_contracts.csv"), contracts));
        Ok(Findings(files))
    }

    fn summary(&self, findings: &Findings) -> String {
        let table = |section: Section| {
            let name = section.name();
            let (keys, values) = section.summary_columns();
            format!("{name}\n{}\n", medians(findings.rows(&format!("_{name}.csv")), keys, values))
        };
        let contracts = || findings.rows("_contracts.csv");
        let kept = contracts().filter(|row| row.holds("correct")).count();
        format!(
            "{}{kept} of {} contracts hold\n",
            self.chosen().map(table).collect::<String>(),
            contracts().count()
        )
    }
}
