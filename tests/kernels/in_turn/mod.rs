//! The kernels that wait for others, run one at a time on one stream. So they pass where kernels cannot overlap, as
//! under memcheck, and each matrix and window is an allocation of its own whose bounds memcheck knows.

mod fused;

use crate::rig::Device;
use gpu_kernels::deadline::TimedOut;
use gpu_kernels::fused::pacer::Pacer;
use gpu_kernels::journal::{EndStep, Sleep, Stamp, entry};
use gpu_kernels::peer::Channels;
use gpu_kernels::table;
use std::time::Duration;
use warpweave::cuda::launcher::{Launch, Launcher};
use warpweave::cuda::memory::DeviceMemory;
use warpweave::cuda::window::PeerWindows;
use warpweave::program::DType::{self, Bf16, F16, F32, U32};
use warpweave::program::{Axis, Collective, Mat, Mesh, Operation, Transfer};
use warpweave::values::{decode, encode};

const RANKS: [usize; 3] = [0, 1, 2];

/// Numbers from -1 to 1 that differ by seed and place. The sums here are exact in every type.
fn pattern(seed: usize, count: u64) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed as u32);
    (0..count).map(|_| (random.next_u32() % 3) as f32 - 1.0).collect()
}

fn added(terms: [Vec<f32>; 3]) -> Vec<f32> {
    (0..terms[0].len()).map(|index| terms.iter().map(|term| term[index]).sum()).collect()
}

/// A rank's rows of a whole matrix.
fn rows_of_rank(whole: &[f32], counts: [u64; 3], cols: u64, rank: usize) -> Vec<f32> {
    whole[(counts[..rank].iter().sum::<u64>() * cols) as usize..][..(counts[rank] * cols) as usize].to_vec()
}

fn collective(rank: usize, operation: Operation<Mat>) -> Collective<Mat> {
    Collective { group: Mesh::new(3, 1, 1).group(Axis::Tp, rank), operation }
}

struct Allocations {
    memories: Vec<DeviceMemory>,
    device: Device,
}

impl Allocations {
    fn open() -> Self {
        Self { memories: Vec::new(), device: Device::open() }
    }

    fn filled(&mut self, bytes: u64, word: u32) -> u64 {
        let partition = &self.device.partition;
        self.memories
            .push_mut(DeviceMemory::filled(&partition.gpu, &partition.streams[0], bytes, word).unwrap())
            .address
    }

    fn holding(&mut self, bytes: &[u8]) -> u64 {
        let address = self.filled(bytes.len() as u64, 0);
        self.memories.last().unwrap().write(&self.device.partition.streams[0], address, bytes).unwrap();
        address
    }

    fn given(&mut self, dtype: DType, cols: u64, values: &[f32]) -> Mat {
        Mat::dense(self.holding(&encode(dtype, values)), dtype, values.len() as u64 / cols, cols)
    }

    /// A matrix of NaN.
    fn blank(&mut self, dtype: DType, rows: u64, cols: u64) -> Mat {
        Mat::dense(self.filled(rows * cols * dtype.bytes(), u32::MAX), dtype, rows, cols)
    }

    fn bytes(&self, address: u64, count: u64) -> Vec<u8> {
        let memory = self.memories.iter().find(|memory| memory.address == address).unwrap();
        memory.read(&self.device.partition.streams[0], address, count).unwrap()
    }

    #[track_caller]
    fn assert_holds(&self, mat: Mat, expected: &[f32]) {
        let actual = decode(mat.dtype, &self.bytes(mat.address, mat.extent()));
        let wrong = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
        assert_eq!((actual.len(), wrong), (expected.len(), None), "{mat:?}");
    }

    fn run(&self, launcher: &Launcher, launches: &[Launch]) -> Option<TimedOut> {
        let stream = &self.device.partition.streams[0];
        // SAFETY: `self` holds the memory, and `expired` waits for the stream.
        launches.iter().for_each(|launch| unsafe { launch.enqueue(stream) }.unwrap());
        launcher.expired(stream).unwrap()
    }

    /// Runs a collective one rank at a time. The other ranks send their data and time out, and then rank `last` finds
    /// all of it. `part` gives a rank's operation, its output, and the values that the output must have.
    fn arrive_last(
        &mut self,
        last: usize,
        part: impl Fn(&mut Self, usize) -> (Operation<Mat>, Mat, Vec<f32>),
    ) {
        self.memories.clear();
        let channels = Channels { members: 3, blocks: 4 };
        let windows =
            PeerWindows { channels, addresses: RANKS.map(|_| self.filled(channels.bytes(), 0)).into() };
        for rank in [(last + 1) % 3, (last + 2) % 3, last] {
            let (operation, out, expected) = part(self, rank);
            let partition = &self.device.partition;
            let launcher =
                Launcher::new(&partition.gpu, &partition.streams[0], 1, Duration::from_millis(10)).unwrap();
            let collective = collective(rank, operation);
            collective.validate().unwrap();
            let expired = self.run(&launcher, &windows.prepare(&launcher, &collective, 0).unwrap());
            if rank == last {
                assert_eq!(expired, None, "{collective:?}");
                self.assert_holds(out, &expected);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_comes_last_to_a_collective_finds_every_message() {
    let mut gpu = Allocations::open();
    // The first two take the low-latency protocol. Every message fits in one round.
    for (last, dtype, cols, counts) in [
        (0, Bf16, 165, [3, 0, 4]),
        (1, F16, 8, [5, 5, 5]),
        (2, Bf16, 33, [701, 0, 900]),
        (1, F32, 32, [500, 600, 700]),
    ] {
        let rows: u64 = counts.iter().sum();
        let sums = added(RANKS.map(|rank| pattern(rank, rows * cols)));
        gpu.arrive_last(last, |gpu, rank| {
            let input = gpu.given(dtype, cols, &pattern(rank, rows * cols));
            let out = gpu.blank(dtype, rows, cols);
            (Operation::AllReduce { input, out }, out, sums.clone())
        });
        gpu.arrive_last(last, |gpu, rank| {
            let input = gpu.given(dtype, cols, &pattern(rank, rows * cols));
            let out = gpu.blank(dtype, counts[rank], cols);
            (
                Operation::ReduceScatter { input, out, counts: counts.into() },
                out,
                rows_of_rank(&sums, counts, cols, rank),
            )
        });
        gpu.arrive_last(last, |gpu, rank| {
            let input = gpu.given(dtype, cols, &rows_of_rank(&sums, counts, cols, rank));
            let out = gpu.blank(dtype, rows, cols);
            (Operation::AllGather { input, out, counts: counts.into() }, out, sums.clone())
        });
    }

    // Each rank sends its rows 1 and 2 to the next in a ring. They are given as a list of indices, or as an extent.
    for (cols, routed) in [(5, false), (8200, false), (5, true), (8200, true)] {
        gpu.arrive_last(0, |gpu, rank| {
            let next = (rank + 1) % 3;
            let previous = (rank + 2) % 3;
            let data = gpu.given(F32, cols, &pattern(rank, 3 * cols));
            let out = gpu.blank(F32, 2, cols);
            let [sends, receives] =
                [(next, data, [1.0, 2.0]), (previous, out, [0.0, 1.0 + f32::from(routed)])].map(
                    |(member, data, numbers)| {
                        let rows = gpu.given(U32, 1, &numbers);
                        let extent = gpu.given(U32, 2, &numbers);
                        vec![Transfer {
                            member,
                            data,
                            rows: (!routed).then_some(rows),
                            extent: routed.then_some(extent),
                        }]
                    },
                );
            (
                Operation::Exchange { sends, receives },
                out,
                pattern(previous, 3 * cols)[cols as usize..].to_vec(),
            )
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_reports_the_time_that_its_pacer_and_its_sleep_took() {
    let mut gpu = Allocations::open();
    let raised = gpu.filled(4, 1);
    let flags = gpu.filled(4 * 70, 0);
    let items: Vec<u64> = (0..70).flat_map(|index| [raised, flags + 4 * index]).collect();
    let items = gpu.holding(bytemuck::cast_slice(&items));
    let step = gpu.holding(&3u64.to_le_bytes());
    let stamps = gpu.filled(16, 0);
    let metrics = gpu.filled(4, 9);
    let words = 2 * (entry::STAMPS + 3);
    let ring = gpu.filled(2 * 8 * words, 0);
    let launcher = &gpu.device.launcher;
    let deadline = launcher.deadline(0);
    let end = EndStep {
        step,
        status: deadline.status,
        stamps,
        metrics,
        ring,
        stamp_count: 2,
        metric_count: 1,
        entries: 2,
    };
    let pacer =
        Pacer { items, count: 70, picoseconds: 10_000_000, latency: 0, first_round: 1, rounds: 1, deadline };
    let launches = [
        launcher.launch(table::stamp, 1, Stamp { to: stamps }),
        launcher.launch(table::pace_flags, 1, pacer),
        launcher.launch(table::stamp, 1, Stamp { to: stamps + 8 }),
        launcher.launch(table::sleep, 1, Sleep { cycles: 3_000_000, deadline }),
        launcher.launch(table::end_step, 1, end),
    ];
    assert_eq!(gpu.run(launcher, &launches.map(Result::unwrap)), None);

    gpu.assert_holds(Mat::dense(flags, U32, 1, 70), &[1.0; 70]);
    let ring: Vec<u64> = bytemuck::pod_collect_to_vec(&gpu.bytes(ring, 2 * 8 * words));
    let (earlier, latest) = ring.split_at(words as usize);
    assert!(earlier.iter().all(|&word| word == 0) && latest.iter().all(|&word| entry::is_of(word, 3)));
    let value = |index: u64| entry::value(latest.as_chunks().0[index as usize]);
    assert_eq!([entry::STATUS, entry::STAMPS + 2].map(value), [0, 9]);
    // 70 items of 10 us, and then 3,000,000 cycles at under 3 GHz.
    let [start, paced, end] = [entry::STAMPS, entry::STAMPS + 1, entry::END].map(value);
    assert!(paced - start >= 700_000 && end - paced >= 1_000_000, "{start} {paced} {end}");
}
