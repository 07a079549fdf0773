//! The two ways to run a fused op: one kernel over peer memory, or pieces on two streams over any transport.

use super::action::{Action, PrepareOptions};
use super::driver::cu;
use super::launcher::{FusedGemm, Launch, Launcher, LinkSpeed};
use super::memory::DeviceMemory;
use super::stream::{Event, Stream};
use super::transport::GroupTransport;
use super::window::Window;
use super::{CudaRank, SmPartition};
use crate::Result;
use crate::backend::Rank;
use crate::error::require;
use crate::program::{Fused, Group, Mat, Piece, StreamKind, Work, WorkspaceSize};
use gpu_kernels::fused::{FusedArgs, RankRows, UNLIMITED, WindowLayout};
use gpu_kernels::peer::MAX_MEMBERS;
use std::rc::Rc;

/// The most rows on a rank, and the widest, that a workspace can be made for.
const MAX_SIDE: u64 = 1 << 22;

/// The speed in GB/s from which a link can serve all idle warps.
const FAST_LINK: f64 = 100.0;

/// What a benchmark may leave out, to see what it costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Omit {
    #[default]
    Nothing,
    Waits,
    WaitsAndCopies,
}

/// A group's windows, as the fused kernels use them.
pub struct FusedWindows {
    pub plan: WindowLayout,
    /// Each member's window, at its address in this process.
    pub addresses: Vec<u64>,
    /// The start of each member's memory, in which the other members read or write its rows in place. Without these, an
    /// all-gather copies its rows into its window, and the experts' fused kernels cannot run.
    pub memories: Option<Vec<u64>>,
    counters: DeviceMemory,
    /// How fast a peer's window can be read, in GB/s.
    link_speed: f64,
}

impl FusedWindows {
    /// The shape of the windows of a workspace.
    pub fn plan(members: usize, size: WorkspaceSize) -> Result<WindowLayout> {
        let WorkspaceSize { rows, cols, expert_flags } = size;
        require!(rows.max(cols) <= MAX_SIDE, "a workspace for {rows} x {cols} has a side over {MAX_SIDE}");
        let dense = WindowLayout::new(members as u32, rows as u32, cols as u32);
        Ok(WindowLayout { flags: dense.flags.max(expert_flags as u32), ..dense })
    }

    /// Every word of every window must start as the same number.
    pub fn new(partition: &SmPartition, plan: WindowLayout, addresses: Vec<u64>, me: usize) -> Result<Self> {
        let stream = &partition.streams[0];
        let next = addresses[(me + 1) % addresses.len()];
        let counters = DeviceMemory::filled(&partition.gpu, stream, plan.counter_bytes(), 0)?;
        let from = next + plan.slot(0);
        let to = addresses[me] + plan.slot(0);
        // SAFETY: both slots are that long, and hold nothing yet.
        let link_speed = unsafe { link_speed(stream, from, to, plan.slot_bytes.min(16 << 20)) }?;
        Ok(Self { plan, addresses, memories: None, counters, link_speed })
    }

    /// How many warps may use a link slower than NVLink: enough to fill it and no more. It is `None` on a fast link.
    fn copy_warps(&self, fused: &Fused<Mat>) -> Option<u32> {
        // The GB/s that one warp moves. The experts' warps spend much of their time on looking up their rows.
        let each = match (fused.routes.is_some(), fused.gathers()) {
            (false, true) => 1.0,  // all-gather
            (false, false) => 1.8, // reduce-scatter
            (true, true) => 0.4,   // dispatch
            (true, false) => 0.6,  // combine
        };
        (self.link_speed < FAST_LINK).then(|| (self.link_speed.max(16.0) / each) as u32)
    }

    /// The fused kernel's launch, for a validated op.
    pub fn launch(
        &self,
        launcher: &Launcher,
        fused: &Fused<Mat>,
        op: u32,
        budget: u32,
        omit: Omit,
    ) -> Result<Launch> {
        self.check_room(fused)?;
        let (own, _, counts) = fused.rows();
        let me = fused.collective.group.me;
        let mut members = [RankRows::default(); MAX_MEMBERS];
        let mut memories = [0; MAX_MEMBERS];
        let mut first_row = 0;
        for (index, &window) in self.addresses.iter().enumerate() {
            let rows = if index == me { own.rows } else { counts.get(index).copied().unwrap_or(0) } as u32;
            members[index] = RankRows { window, first_row, rows };
            memories[index] = self.memories.as_ref().map_or(0, |memories| memories[index]);
            first_row += rows;
        }
        let copy_warps = self.copy_warps(fused);
        let link = if copy_warps.is_some() { LinkSpeed::Slow } else { LinkSpeed::Fast };
        launcher.prepare_fused(
            fused,
            op,
            budget,
            link,
            |FusedGemm { core, own_map, pull_order, send_order }| FusedArgs {
                pull_order,
                send_order,
                own_map,
                core,
                members,
                plan: self.plan,
                own: own.address,
                counters: self.counters.address,
                me: me as u32,
                copy_warps: copy_warps.unwrap_or(UNLIMITED),
                waits: (omit == Omit::Nothing).into(),
                copies: (omit != Omit::WaitsAndCopies).into(),
                memories,
                keeps_own_rows: fused.keeps_own_rows.into(),
            },
        )
    }

    fn check_room(&self, fused: &Fused<Mat>) -> Result<()> {
        let WorkspaceSize { rows, cols, expert_flags } = fused.workspace_size();
        let members = fused.collective.group.size;
        let has_room = if fused.routes.is_some() {
            self.memories.is_some() && expert_flags <= self.plan.flags.into()
        } else {
            let needed = Self::plan(members, WorkspaceSize::dense([rows, cols]))?;
            needed.slot_bytes <= self.plan.slot_bytes && needed.flags <= self.plan.flags
        };
        require!(
            has_room && members == self.addresses.len(),
            "{rows} x {cols} on each of {members} ranks does not fit the windows"
        );
        Ok(())
    }
}

/// The speed of the fastest of many copies, in GB/s. A reading that is too low would leave every later call too few
/// copying warps. So the copies run back to back, which hides the host's delays, and a slow reading is repeated in case
/// the link was in a power-saving state.
///
/// # Safety
/// Both addresses must have `bytes` behind them, which nothing else writes or needs.
unsafe fn link_speed(stream: &Stream, from: u64, to: u64, bytes: u64) -> Result<f64> {
    let ends = (0..8).map(|_| Event::timed()).collect::<Result<Vec<_>>>()?;
    let mut best = 0.0;
    for _ in 0..8 {
        for end in &ends {
            // SAFETY: passed on to the caller.
            unsafe { cu!(cuMemcpyAsync(to, from, bytes as usize, stream.raw()))? };
            end.record(stream)?;
        }
        stream.synchronize()?;
        for [before, after] in ends.array_windows() {
            best = f64::max(best, bytes as f64 / after.microseconds_since(before)? / 1e3);
        }
        if best >= FAST_LINK {
            break;
        }
    }
    Ok(best)
}

/// How a workspace runs its fused ops.
enum FusedForm {
    OneKernel { windows: FusedWindows, _window: Window, _memories: Option<Window> },
    Pieces { transport: Rc<GroupTransport>, inbox: DeviceMemory },
}

/// The memory that a group's fused ops communicate through.
pub struct Workspace {
    form: FusedForm,
    size: WorkspaceSize,
}

impl Workspace {
    /// Whether a group's workspaces run one kernel. See [`CudaRank::uses_peer_memory`] for who must call it.
    pub fn runs_one_kernel(rank: &CudaRank, group: Group) -> Result<bool> {
        Ok(rank.launcher.runs_wgmma() && rank.uses_peer_memory(group)?)
    }

    /// A workspace that runs one kernel where it can, and pieces elsewhere. Every rank of the world calls it, each
    /// for its own group.
    ///
    /// If all ranks give a `memory`, each op's own rows must lie in it, and the other ranks use them there.
    pub fn open(
        rank: &CudaRank,
        group: Group,
        size: WorkspaceSize,
        memory: Option<&Rc<DeviceMemory>>,
    ) -> Result<Rc<Self>> {
        let plan = FusedWindows::plan(group.size, size)?;
        if !Self::runs_one_kernel(rank, group)? {
            return Self::open_for_pieces(rank, group, size);
        }
        let window = Window::open(rank, group, plan.slot(plan.members), rank.initial_counter)?;
        let memories = memory.map(|memory| Window::share(rank, group, memory)).transpose()?;
        let mut windows = FusedWindows::new(&rank.partition, plan, window.addresses.clone(), group.me)?;
        windows.memories = memories.as_ref().map(|memories| memories.addresses.clone());
        // Measuring the link wrote to this rank's window, so no peer may use it before now.
        rank.barrier()?;
        let form = FusedForm::OneKernel { windows, _window: window, _memories: memories };
        Ok(rank.keep_alive(Self { form, size }))
    }

    /// [`Self::open`] for a workspace that always runs pieces.
    pub fn open_for_pieces(rank: &CudaRank, group: Group, size: WorkspaceSize) -> Result<Rc<Self>> {
        let bytes = group.size as u64 * FusedWindows::plan(group.size, size)?.slot_bytes;
        let inbox = DeviceMemory::filled(&rank.partition.gpu, rank.stream(), bytes, 0)?;
        let form = FusedForm::Pieces { transport: rank.transport(group)?, inbox };
        Ok(rank.keep_alive(Self { form, size }))
    }

    /// The windows, if it runs one kernel.
    pub fn windows(&self) -> Option<&FusedWindows> {
        match &self.form {
            FusedForm::OneKernel { windows, .. } => Some(windows),
            FusedForm::Pieces { .. } => None,
        }
    }

    /// The part of [`CudaRank::prepare`] that is for a fused op.
    pub(super) fn prepare(
        &self,
        rank: &CudaRank,
        fused: &Fused<Mat>,
        options: PrepareOptions,
    ) -> Result<Action> {
        fused.validate()?;
        let [rows, cols] = fused.capacity();
        let WorkspaceSize { rows: most_rows, cols: most_cols, .. } = self.size;
        require!(
            rows <= most_rows && cols <= most_cols,
            "a rank has {rows} x {cols}, and the workspace is for {most_rows} x {most_cols}"
        );
        match &self.form {
            FusedForm::OneKernel { windows, .. } => {
                let launch =
                    windows.launch(&rank.launcher, fused, options.op, options.max_sms, Omit::Nothing);
                launch.map(Action::Launch)
            }
            FusedForm::Pieces { transport, .. } if fused.routes.is_some() => {
                let options = PrepareOptions { workspace: None, transport: Some(transport), ..options };
                fused.apart().iter().map(|work| rank.prepare(work, options)).collect()
            }
            FusedForm::Pieces { transport, inbox } => {
                let options = PrepareOptions {
                    op: options.op,
                    max_sms: options.max_sms.min(rank.sms_beside_collective()),
                    allow_split_k: false,
                    workspace: None,
                    transport: Some(transport),
                };
                on_two_streams(rank, &fused.pieces(inbox.address), |work| rank.prepare(work, options))
            }
        }
    }
}

/// A piece that is ready for its stream.
struct PreparedPiece {
    communicates: bool,
    /// The earlier piece, on the other stream, that it waits for.
    wait: Option<usize>,
    action: Action,
    done: Event,
}

/// Pieces as one action for the compute stream, which forks the communication stream and joins it again.
pub fn on_two_streams(
    rank: &CudaRank,
    pieces: &[Piece],
    prepare: impl Fn(&Work<Mat>) -> Result<Action>,
) -> Result<Action> {
    let prepare_piece = |(work, wait): &Piece| {
        Ok(PreparedPiece {
            communicates: matches!(work, Work::Collective(_)),
            wait: *wait,
            action: prepare(work)?.without_pdl(),
            done: Event::new()?,
        })
    };
    let pieces = pieces.iter().map(prepare_piece).collect::<Result<Vec<_>>>()?;
    let fork = Event::new()?;
    let join = Event::new()?;
    // SAFETY: an action does not outlive its rank.
    let communication =
        unsafe { Stream::borrowed(rank.partition.streams[StreamKind::Communication as usize].raw()) };
    Ok(Action::Custom(Box::new(move |compute| {
        communication.follow(compute, &fork)?;
        for piece in &pieces {
            let stream = if piece.communicates { &communication } else { compute };
            if let Some(earlier) = piece.wait {
                stream.wait_for(&pieces[earlier].done)?;
            }
            // SAFETY: passed on to the caller of `Action::enqueue`.
            unsafe { piece.action.enqueue(stream)? };
            piece.done.record(stream)?;
        }
        compute.follow(&communication, &join)
    })))
}
