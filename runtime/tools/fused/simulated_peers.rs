//! The other ranks of a group, where only rank 0 runs: their windows, and a pacer that raises their flags.
//!
//! The pacer needs a multiprocessor, so the fused kernel has two fewer than the GPU.

use super::load::ExpertLoad;
use super::pacing::{MAX_ITEMS, MODELLED_BYTES_PER_SECOND, MODELLED_LATENCY_NANOSECONDS, Pacing};
use super::{FusedCase, FusedStep, SetUp};
use crate::Result;
use crate::cuda::CudaRank;
use crate::cuda::action::Action;
use crate::cuda::driver::cu;
use crate::cuda::fused::{FusedWindows, Omit};
use crate::cuda::memory::{DeviceMemory, PinnedMemory};
use crate::cuda::stream::{Event, Stream};
use crate::error::require;
use crate::program::kernels::{Pointwise, SumRanks};
use crate::program::{Collective, DType, Epilogue, Fused, Kernel, Mat, StreamKind, Transfer, WorkspaceSize};
use gpu_kernels::fused::order::{MAX_SLICES, PullOrder};
use gpu_kernels::fused::pacer::Pacer;
use gpu_kernels::gemm::wgmma::TILE_ROWS;
use gpu_kernels::table;
use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;

/// A round that no benchmark reaches. Flags that hold it never make a kernel wait.
const LAST_ROUND: u32 = 1 << 30;

pub struct SimulatedPeers {
    case: FusedCase,
    load: Option<ExpertLoad>,
    windows: FusedWindows,
    /// The most rows that go between rank 0 and a peer, either way.
    peer_rows: u64,
    max_sms: u32,
    /// The pacer's items, followed by [`Pacing::stream_flags`].
    table: DeviceMemory,
    pacer: Cell<Pacer>,
    /// The stream for incoming copies, so that they overlap with outgoing ones.
    incoming: Stream,
    handover: Event,
    _windows: Vec<Box<dyn Any>>,
}

impl SimulatedPeers {
    /// Refuses a case whose peers cannot be simulated.
    pub fn check(case: &FusedCase) -> Result<()> {
        let FusedCase { step, world, rows, .. } = *case;
        let cols = case.cols();
        let plan = FusedWindows::plan(world, WorkspaceSize::dense([rows, cols]))?;
        let flags_of_peer = match step {
            FusedStep::Ag => {
                rows.div_ceil(TILE_ROWS.into()) * u64::from(PullOrder::new(cols as u32, MAX_SLICES, 1).slices)
            }
            FusedStep::Rs => plan.flags.into(),
            FusedStep::Dispatch | FusedStep::Combine => return Ok(()),
        };
        let items = (world as u64 - 1) * flags_of_peer;
        require!(
            items <= MAX_ITEMS,
            "the simulated peers would raise {items} flags, and the limit is {MAX_ITEMS}: use fewer tokens, or --set-up ranks"
        );
        // `Self::inbox` takes the slots for one matrix, so they must have no padding between them.
        require!(
            step == FusedStep::Ag || plan.slot_bytes == 2 * rows * cols,
            "a rank's result is {rows} x {cols}, and simulated peers need its elements to be a multiple of 512: \
             use other sizes, or --set-up ranks"
        );
        Ok(())
    }

    pub fn new(rank: &CudaRank, case: FusedCase, op: &Fused<Mat>, max_sms: u32) -> Result<Rc<Self>> {
        let gpu = &rank.partition.gpu;
        let stream = rank.stream();
        let load = ExpertLoad::of(&case);
        let most_rows = |load: &ExpertLoad| {
            (1..case.world).map(|peer| load.between(0, peer).max(load.between(peer, 0))).fold(0, u64::max)
        };
        let peer_rows = load.as_ref().map_or(case.rows, most_rows);
        let plan = FusedWindows::plan(case.world, op.workspace_size())?;
        let own = DeviceMemory::filled(gpu, stream, plan.slot(plan.members), 0)?;
        // The peers never hold a round up, and have their rows at the start of their memory.
        for peer in 1..plan.members {
            for flag in [plan.consumed(peer), plan.pulled(peer), plan.writable(peer)] {
                own.write(stream, own.address + flag, &LAST_ROUND.to_le_bytes())?;
            }
            own.write(stream, own.address + plan.location(peer), bytemuck::bytes_of(&[0, peer_rows]))?;
        }
        let mut addresses = vec![own.address];
        let mut kept = vec![Box::new(own) as Box<dyn Any>];
        let peer_bytes = plan.slot(1) + 4 * peer_rows * case.cols();
        for _ in 1..case.world {
            let (address, memory): (u64, Box<dyn Any>) = if case.set_up == SetUp::Pcie {
                PinnedMemory::new(gpu, peer_bytes as usize / 8)
                    .map(|memory| (memory.address, Box::new(memory) as _))?
            } else {
                DeviceMemory::filled(gpu, stream, peer_bytes, 0)
                    .map(|memory| (memory.address, Box::new(memory) as _))?
            };
            addresses.push(address);
            kept.push(memory);
        }
        let mut windows = FusedWindows::new(&rank.partition, plan, addresses, 0)?;
        windows.memories = Some(windows.addresses.iter().map(|window| window + plan.slot(0)).collect());

        let table = DeviceMemory::filled(gpu, stream, 16 * MAX_ITEMS + 4 * (case.world as u64 + 1), 0)?;
        let max_sms = max_sms.min(rank.partition.multiprocessors - 2);
        let launch = windows.launch(&rank.launcher, op, 0, max_sms, Omit::Nothing)?;
        let pacing = Pacing { case, windows: &windows, stream_flags: table.address + 16 * MAX_ITEMS };
        let items = pacing.items(&launch);
        table.write(stream, table.address, bytemuck::cast_slice(&items.flags))?;
        let (picoseconds, latency) = match case.set_up {
            SetUp::Modelled => (
                (items.bytes_each / MODELLED_BYTES_PER_SECOND * 1e12).ceil() as u32,
                MODELLED_LATENCY_NANOSECONDS,
            ),
            SetUp::Pcie | SetUp::Ranks => (0, 0),
        };
        let pacer = Pacer {
            items: table.address,
            count: items.flags.len() as u32,
            picoseconds,
            latency,
            first_round: 1,
            rounds: 0,
            deadline: rank.launcher.deadline(0),
        };
        // Preparing a launch loads the kernel, so that it is not loaded during a measurement.
        rank.launcher.launch(table::pace_flags, 0, pacer)?;
        Ok(Rc::new(Self {
            case,
            load,
            windows,
            peer_rows,
            max_sms,
            table,
            pacer: pacer.into(),
            incoming: Stream::new(0)?,
            handover: Event::new()?,
            _windows: kept,
        }))
    }

    /// One rank's rows, in a slot of a member's window.
    fn slot(&self, member: usize, slot: usize) -> Mat {
        let first = self.windows.addresses[member] + self.windows.plan.slot(0);
        let rows = self.peer_rows;
        Mat::dense(first + 2 * slot as u64 * rows * self.case.cols(), DType::Bf16, rows, self.case.cols())
    }

    /// The rows that a peer sends to rank 0.
    pub fn source(&self, peer: usize) -> Mat {
        self.slot(peer, usize::from(!self.case.step.gathers()))
    }

    /// Where rank 0's results for a peer go.
    fn destination(&self, send: &Transfer<Mat>) -> Mat {
        self.slot(send.member, 0).slice_rows(0, send.data.rows)
    }

    /// Where all ranks' partial sums for rank 0 are stacked.
    pub fn inbox(&self) -> Mat {
        Mat { rows: self.case.world as u64 * self.case.rows, ..self.slot(0, 0) }
    }

    /// What rank 0 sends in a collective, and what it receives.
    fn messages(&self, collective: &Collective<Mat>) -> (Vec<Transfer<Mat>>, Vec<Transfer<Mat>>) {
        self.load.as_ref().map_or(collective.messages(), |load| load.settle(collective).messages())
    }

    /// For an op that sends its results: the rows that have reached each peer, paired with the rows that the unfused
    /// form computed for that peer.
    pub fn deliveries(&self, op: &Fused<Mat>) -> Vec<[Mat; 2]> {
        let (sends, _) = self.messages(&op.collective);
        sends.iter().filter(|send| send.member != 0).map(|send| [self.destination(send), send.data]).collect()
    }

    /// The rows of a combine's result that rank 0's own experts give.
    pub fn own_result(&self, op: &Fused<Mat>) -> Mat {
        self.messages(&op.collective).1[0].data
    }

    /// The copies that bring the peers' messages in, each with its peer.
    fn incoming_copies(&self, collective: &Collective<Mat>) -> Vec<(usize, [Mat; 2])> {
        let copy = |&Transfer { member, data, .. }: &Transfer<Mat>| {
            let to = if collective.sums() { self.slot(0, member) } else { data };
            (member, [self.source(member).slice_rows(0, to.rows), to])
        };
        self.messages(collective).1.iter().filter(|receive| receive.member != 0).map(copy).collect()
    }

    /// Starts the pacer for the next calls of the fused op.
    pub fn pace(&self, rank: &CudaRank, rounds: u32) -> Result<()> {
        let launch =
            rank.launcher.launch(table::pace_flags, 1, Pacer { rounds, ..self.pacer.get() })?.without_pdl();
        // SAFETY: the benchmark waits for both streams before it lets go of any memory.
        unsafe { launch.enqueue(&rank.partition.streams[StreamKind::Communication as usize]) }
    }

    /// The real fused kernel. Over PCIe the copy engine brings in the peers' results beside it.
    pub fn fused(self: &Rc<Self>, rank: &CudaRank, op: &Fused<Mat>, omit: Omit) -> Result<Action> {
        let this = self.clone();
        let launch = self.windows.launch(&rank.launcher, op, 0, self.max_sms, omit)?;
        let signals = self.case.set_up == SetUp::Pcie && omit == Omit::Nothing;
        let copies = if signals && !op.gathers() { self.incoming_copies(&op.collective) } else { Vec::new() };
        Ok(Action::Custom(Box::new(move |stream| {
            let pacer = this.pacer.get();
            this.pacer.set(Pacer { first_round: pacer.first_round + 1, ..pacer });
            let stream_flags = this.table.address + 16 * MAX_ITEMS;
            let pacing = Pacing { case: this.case, windows: &this.windows, stream_flags };
            // SAFETY: passed on to the caller of `Action::enqueue`.
            unsafe {
                let raise = |member, stream: &Stream| {
                    cu!(cuStreamWriteValue32_v2(
                        stream.raw(),
                        pacing.stream_flag(member),
                        pacer.first_round,
                        0
                    ))
                };
                if !copies.is_empty() {
                    this.incoming.follow(stream, &this.handover)?;
                } else if signals {
                    raise(0, stream)?;
                }
                launch.enqueue(stream)?;
                for &(peer, [from, to]) in copies.iter().rev() {
                    copy(from, to, &this.incoming)?;
                    raise(peer, &this.incoming)?;
                }
            }
            Ok(())
        })))
    }

    /// A collective's transfers between this rank and its peers, by the copy engine and both ways at once.
    pub fn transfers(self: &Rc<Self>, collective: &Collective<Mat>) -> Action {
        let this = self.clone();
        let (mut sends, _) = self.messages(collective);
        // In a gather or a dispatch the peers would pull for themselves.
        sends.retain(|send| send.member != 0 && !self.case.step.gathers());
        let incoming = self.incoming_copies(collective);
        Action::Custom(Box::new(move |stream| {
            this.incoming.follow(stream, &this.handover)?;
            // SAFETY: passed on to the caller of `Action::enqueue`.
            unsafe {
                sends.iter().try_for_each(|send| copy(send.data, this.destination(send), stream))?;
                incoming.iter().try_for_each(|&(_, [from, to])| copy(from, to, &this.incoming))?;
            }
            stream.follow(&this.incoming, &this.handover)
        }))
    }

    /// What is left of an op's collective after its transfers: this rank's own rows, and the sum.
    pub fn local_part(&self, op: &Fused<Mat>) -> Vec<Kernel<Mat>> {
        let (sends, receives) = self.messages(&op.collective);
        let copy_to =
            |out| Kernel::Pointwise(Pointwise { input: sends[0].data, epilogue: Epilogue::store(out) });
        if !op.collective.sums() {
            return vec![copy_to(receives[0].data)];
        }
        vec![
            copy_to(self.slot(0, 0)),
            Kernel::SumRanks(SumRanks { input: self.inbox(), out: receives[0].data }),
        ]
    }
}

/// # Safety
/// Both must be dense, of one size, and stay alive until it has run.
unsafe fn copy(from: Mat, to: Mat, stream: &Stream) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { cu!(cuMemcpyAsync(to.address, from.address, from.extent() as usize, stream.raw())) }
}
