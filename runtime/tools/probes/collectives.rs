//! Five experiments on all-reduce, and the contracts that their results must keep.

use super::harness::{Harness, microseconds, with_padding};
use super::streams::{AsyncCollective, Needs, StreamId, Streams};
use super::{Affinity, Findings, Probe, check_repeats, check_size, numerics};
use crate::Result;
use crate::error::require;
use crate::launch::Job;
use crate::program::DType;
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

    /// The columns that its summary is grouped by, and the columns whose medians it shows.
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

/// The rows and checks that one rank records in one section.
pub(super) struct SectionLog {
    section: Section,
    /// The columns that every row starts with.
    prefix: Row,
    rows: Vec<Row>,
    contracts: Vec<Row>,
}

impl SectionLog {
    pub fn row(&mut self, row: Row) {
        self.rows.push(self.prefix.clone().and(row));
    }

    /// Records a check, which becomes a row of the contracts file.
    pub fn contract(&mut self, name: String, correct: bool, detail: &str) {
        self.contracts
            .push(self.prefix.clone().and(row! { section: self.section.name(), name, correct, detail }));
    }

    /// Records a row, and also records its `correct` column as a contract.
    fn checked_row(&mut self, name: String, row: Row) {
        self.contract(name, row.holds("correct"), IS_THE_SUM);
        self.row(row);
    }
}

impl Collectives {
    fn chosen(&self) -> impl Iterator<Item = Section> {
        Section::ALL.into_iter().filter(|section| self.sections.contains(section))
    }

    /// The cases of every cycle. Odd cycles run in reverse, so that no case always follows the same one.
    fn alternating<'a, T>(&self, cases: &'a [T]) -> impl Iterator<Item = (u64, &'a T)> + use<'a, T> {
        let place = |cycle: u64, index: usize| if cycle % 2 == 1 { cases.len() - 1 - index } else { index };
        (0..self.cycles)
            .flat_map(move |cycle| (0..cases.len()).map(move |index| (cycle, &cases[place(cycle, index)])))
    }

    fn asynchronous<S: Streams>(&self, harness: &Harness<S>, log: &mut SectionLog) -> Result<()> {
        let streams = harness.streams;
        for size_bytes in ASYNC_BYTES {
            let [data] = harness.lay_out(DType::F32, [size_bytes / 4]);
            let task = harness.all_reduce(data, data)?;
            harness.run(&vec![&task; self.warmups as usize])?;
            let mut call = AsyncCollective::new(streams, task)?;
            for cycle in 0..self.cycles {
                harness.fill(data)?;
                harness.synchronize_ranks()?;
                streams.record(StreamId::COMPUTE, &harness.start)?;
                let called = Instant::now();
                let handle = call.start()?;
                let returned = Instant::now();
                let work_completed_after_return = handle.is_complete()?;
                handle.hold(StreamId::COMPUTE)?;
                let waited = Instant::now();
                streams.record(StreamId::COMPUTE, &harness.end)?;
                let event_ready_after_wait = streams.has_passed(&harness.end)?;
                streams.block(&harness.end)?;
                let completed = Instant::now();
                let row = row! {
                    size_bytes,
                    cycle,
                    host_enqueue_us: microseconds(called, returned),
                    host_wait_us: microseconds(returned, waited),
                    host_to_gpu_complete_us: microseconds(called, completed),
                    gpu_dependency_us: streams.microseconds(&harness.start, &harness.end)?,
                    work_completed_after_return,
                    event_ready_after_wait,
                    correct: harness.holds_sum(data)?,
                };
                log.checked_row(format!("size-{size_bytes}-cycle-{cycle}"), row);
            }
        }
        Ok(())
    }

    fn decomposition<S: Streams>(&self, harness: &Harness<S>, log: &mut SectionLog) -> Result<()> {
        for size_bytes in DECOMPOSITION_BYTES {
            let length = size_bytes / 4;
            let [direct, input, shard, gathered] =
                harness.lay_out(DType::F32, [length, length, length / harness.world as u64, length]);
            let whole = harness.all_reduce(direct, direct)?;
            let scatter = harness.reduce_scatter(input, shard)?;
            let gather = harness.all_gather(shard, gathered)?;
            harness.fill(input)?;
            harness.run(&[&whole, &scatter, &gather].repeat(self.warmups as usize))?;
            let ways = [("direct", vec![&whole], direct), ("rs_ag", vec![&scatter, &gather], gathered)];
            for (cycle, &(mode, ref tasks, out)) in self.alternating(&ways) {
                if out == direct {
                    harness.fill(direct)?;
                } else {
                    harness.fill_with_nan(shard)?;
                    harness.fill_with_nan(gathered)?;
                }
                let row = row! { size_bytes, mode, cycle, duration_us: harness.time(0, tasks)?, correct: harness.holds_sum(out)? };
                log.checked_row(format!("size-{size_bytes}-{mode}-cycle-{cycle}"), row);
            }
            let equal = harness.are_equal(direct, gathered)?;
            log.contract(format!("size-{size_bytes}-equivalence"), equal, "both ways give the same bits");
        }
        Ok(())
    }

    /// Each call reduces its own fragment of one buffer, so one check of that buffer covers all calls.
    fn fragmentation<S: Streams>(&self, harness: &Harness<S>, log: &mut SectionLog) -> Result<()> {
        let total_bytes = self.fragmentation_mib << 20;
        let [input, out] = harness.lay_out(DType::F16, [total_bytes / 2; 2]);
        let fragments = |&count: &u64| {
            let each = input.cols / count;
            let fragment = |index| {
                harness.all_reduce(input.slice_cols(index * each, each), out.slice_cols(index * each, each))
            };
            (0..count).map(fragment).collect()
        };
        let fragmentations: Vec<Vec<S::Task>> =
            self.fragment_counts.iter().map(fragments).collect::<Result<_>>()?;
        harness.fill(input)?;
        harness.run(&fragmentations.iter().map(|tasks| &tasks[0]).collect::<Vec<_>>())?;
        for (cycle, tasks) in self.alternating(&fragmentations) {
            harness.fill_with_nan(out)?;
            let count = tasks.len() as u64;
            let duration_us = harness.time(0, &tasks.iter().collect::<Vec<_>>())?;
            let row = row! {
                total_bytes,
                fragment_count: count,
                fragment_bytes: total_bytes / count,
                cycle,
                duration_us,
                per_collective_us: duration_us / count as f64,
                logical_payload_GBs: total_bytes as f64 / duration_us / 1e3,
                correct: harness.holds_sum(out)?,
            };
            log.checked_row(format!("count-{count}-cycle-{cycle}"), row);
        }
        Ok(())
    }

    fn decode<S: Streams>(&self, harness: &Harness<S>, log: &mut SectionLog) -> Result<()> {
        let collectives = self.decode_collectives as usize;
        let mut cases = Vec::new();
        let [input, out] = harness.lay_out(DType::F16, [DECODE_TOKENS[3] * HIDDEN_SIZE; 2]);
        harness.fill(input)?;
        for tokens in DECODE_TOKENS {
            let [input, out] = [input, out].map(|mat| mat.slice_cols(0, tokens * HIDDEN_SIZE));
            let task = harness.all_reduce(input, out)?;
            harness.run(&[&task])?;
            let graph = harness.streams.graph(&vec![&task; collectives])?;
            harness.run(graph.as_ref().as_slice())?;
            cases.push((tokens, out, task, graph));
        }
        for (cycle, &(tokens, out, ref task, ref graph)) in self.alternating(&cases) {
            let checked = |tasks: &[&S::Task]| -> Result<(f64, bool)> {
                harness.fill_with_nan(out)?;
                Ok((harness.time(0, tasks)?, harness.holds_sum(out)?))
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
            log.checked_row(format!("tokens-{tokens}-cycle-{cycle}"), row);
        }
        Ok(())
    }

    /// Checks a section's flags, and returns the bytes of memory that it needs.
    fn section_bytes(&self, section: Section, world: u64) -> Result<u64> {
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
        let larger =
            |most: u64, section| self.section_bytes(section, job.world as u64).map(|bytes| most.max(bytes));
        Ok(Needs { bytes: with_padding(self.chosen().try_fold(0, larger)?), extra_streams: 0 })
    }

    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings> {
        let harness = Harness::new(streams)?;
        let mut files = Vec::new();
        let mut contracts = Vec::new();
        let rank = harness.rank;
        self.affinity.pin(rank)?;
        for section in self.chosen() {
            let prefix = row! { rank, world_size: harness.world };
            let mut log = SectionLog { section, prefix, rows: Vec::new(), contracts: Vec::new() };
            match section {
                Section::Async => self.asynchronous(&harness, &mut log),
                Section::Decomposition => self.decomposition(&harness, &mut log),
                Section::Fragmentation => self.fragmentation(&harness, &mut log),
                Section::Decode => self.decode(&harness, &mut log),
                Section::Numerics => numerics::measure(&harness, &mut log),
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
