//! Writing checkpoints and exports.
//!
//! A save makes one file, whatever the layout. Rank 0 creates it under a temporary name, and each rank writes its own
//! pieces into it, on a thread of its own. The writers synchronise only through files: each leaves a receipt once its
//! pieces are synced, and rank 0's writer renames the file when it has all receipts. So they share no communicator with
//! the training steps.

mod contents;
mod writer;

pub(super) use contents::export_dtype;
pub use contents::{EXPORT, SavedTensors, export_whole};

use super::kept::CheckpointRotation;
use super::transfer::{Piece, gather, in_rounds};
use super::{RunEvent, TrainingRun, checkpoint};
use crate::backend::{Executor, Rank};
use crate::error::{error, note};
use crate::files::{Folder, StagedFile, TensorLayout};
use crate::launch::{Backend, Placement};
use crate::model::LoweredModel;
use crate::{Error, Result};
use memmap2::MmapMut;
use rayon::prelude::*;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};
use writer::{Commit, HeaderMaker, PieceWriter, Publication};

/// Ranks that stream their pieces pass a barrier after this many bytes each, so that no rank waits long enough to time
/// out.
const ROUND_BYTES: u64 = 256 << 20;
/// Ranks that wait for their writer threads exchange their state this often, so that no rank times out.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// When a run fails, rank 0 waits this much longer for the others' receipts. The save is of an earlier, sound step.
const GRACE: Duration = Duration::from_secs(5);

/// What a background thread ends with.
struct WriterOutcome {
    /// The snapshot's memory, for the next save.
    snapshot: Option<MmapMut>,
    /// Whether it put a file in place.
    published: Result<bool>,
}

/// One rank's side of a run's saves. All ranks make the same calls, apart from [`Self::poll`].
pub(super) struct Saver<'a> {
    run: &'a TrainingRun,
    tensors: &'a SavedTensors,
    rank: &'a dyn Rank,
    model: &'a LoweredModel,
    listener: &'a dyn Fn(RunEvent),
    /// This rank's path to the folder.
    path: &'a Path,
    /// The locked folder. Only rank 0 has it.
    folder: Option<Arc<Folder>>,
    /// Sets this run's temporary files apart from those of any other.
    token: u128,
    /// Whether every rank sees rank 0's folder. If not, rank 0 writes all.
    is_shared: bool,
    has_written_model_files: bool,
    /// Room for this rank's pieces of a checkpoint, while no thread has it. With none, saves are streamed.
    snapshot: Option<MmapMut>,
    thread: Option<Receiver<WriterOutcome>>,
    /// The file that is being written or was written last, and its step.
    current: Option<(StagedFile, u64)>,
    give_up_at: Arc<OnceLock<Instant>>,
    failure: Option<Error>,
}

impl<'a> Saver<'a> {
    /// Gives none for a run that does not save. `folder` is rank 0's lock on the run's folder.
    pub fn new(
        run: &'a TrainingRun,
        rank: &'a dyn Rank,
        model: &'a LoweredModel,
        placement: &Placement,
        folder: Option<Arc<Folder>>,
        listener: &'a dyn Fn(RunEvent),
    ) -> Result<Option<Self>> {
        let (Some(path), Some(tensors)) = (&run.files.save, &run.saved_tensors) else { return Ok(None) };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let mut this = Self {
            run,
            tensors,
            rank,
            model,
            listener,
            path,
            folder,
            token: rank.all_gather_value(&now)?[0],
            is_shared: true,
            has_written_model_files: false,
            snapshot: None,
            thread: None,
            current: None,
            give_up_at: Arc::default(),
            failure: None,
        };
        this.is_shared = this.all_see_the_folder()?;
        let first = run.initial.progress().step;
        if !this.is_shared {
            this.note(format_args!(
                "not every rank sees {}, so rank 0 writes all of each save while training waits",
                path.display()
            ));
        } else if run.files.save_every.is_some_and(|every| every - first % every < run.steps - first) {
            this.reserve_snapshot(placement)?;
        }
        Ok(Some(this))
    }

    fn note(&self, text: impl std::fmt::Display) {
        if self.rank.rank() == 0 {
            note(text);
        }
    }

    fn all_see_the_folder(&self) -> Result<bool> {
        let probe = StagedFile::new(self.path, checkpoint::FILE, &format!("{:x}", self.token));
        self.folder.iter().try_for_each(|_| probe.create(0))?;
        self.rank.barrier()?;
        let seen = self.rank.all_gather_value(&probe.open().is_ok())?;
        self.folder.iter().for_each(|_| probe.discard());
        Ok(seen.into_iter().all(|is_seen| is_seen))
    }

    /// Takes the memory for snapshots, if those of each host's ranks need at most half of what is free there.
    fn reserve_snapshot(&mut self, placement: &Placement) -> Result<()> {
        let elements: usize =
            self.tensors.checkpoint_pieces(self.model).iter().map(|piece| piece.region.elements()).sum();
        let in_process = match placement.backend {
            Backend::Cpu | Backend::SharedGpu => self.tensors.checkpoint.bytes,
            Backend::Processes { .. } => 4 * elements as u64,
        };
        let has_room = placement.check_memory(&[], 2 * in_process).is_ok();
        let memory = has_room.then(|| MmapMut::map_anon(4 * elements).ok()).flatten();
        let all_have_room =
            self.rank.all_gather_value(&memory.is_some())?.into_iter().all(|has_room| has_room);
        let Some(mut memory) = memory.filter(|_| all_have_room) else {
            self.note("the host's memory has no room for a snapshot, so training waits for each save");
            return Ok(());
        };
        // A page fault takes longer than copying the page, so a thread touches all pages while the first steps run.
        self.spawn(move || {
            memory.par_chunks_mut(4 << 20).for_each(|pages| pages.fill(u8::MAX));
            WriterOutcome { snapshot: Some(memory), published: Ok(false) }
        })
    }

    fn spawn(&mut self, work: impl FnOnce() -> WriterOutcome + Send + 'static) -> Result<()> {
        let (sender, receiver) = channel();
        let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
        thread.map_err(|cause| error!(Failed, "the thread that saves cannot be started: {cause}"))?;
        self.thread = Some(receiver);
        Ok(())
    }

    /// Starts to save all of the run's state after a step, once the save before it has ended. It returns when the steps
    /// may go on.
    pub fn checkpoint(&mut self, executor: &mut dyn Executor, step: u64) -> Result<()> {
        self.finish()?;
        let metadata = checkpoint::metadata(self.run, step);
        let layout = self.tensors.checkpoint.clone();
        let last_step = self.current.as_ref().map_or(self.run.initial.progress().step, |&(_, step)| step);
        let rotation = CheckpointRotation { last_step, step, keep: self.run.files.keep };
        let save = FileSave {
            name: checkpoint::FILE,
            step,
            layout: layout.clone(),
            pieces: self.tensors.checkpoint_pieces(self.model),
            header: Box::new(move |checksums| layout.header(metadata.clone(), Some(checksums))),
            commit: Box::new(move |staged, folder| rotation.commit(staged, folder)),
        };
        self.start(executor, save)
    }

    /// Saves the weights alone, and waits until they are in place.
    pub fn export(&mut self, executor: &mut dyn Executor, step: u64) -> Result<()> {
        self.finish()?;
        self.snapshot = None;
        let metadata = checkpoint::export_metadata(&self.run.recipe, step);
        let layout = self.tensors.export.clone();
        let save = FileSave {
            name: EXPORT,
            step,
            layout: layout.clone(),
            pieces: self.tensors.export_pieces(self.model),
            header: Box::new(move |_| layout.header(metadata.clone(), None)),
            commit: Box::new(StagedFile::commit),
        };
        self.start(executor, save)?;
        self.finish()
    }

    fn start(&mut self, executor: &mut dyn Executor, save: FileSave) -> Result<()> {
        let FileSave { name, step, layout, pieces, header, commit } = save;
        let staged = StagedFile::new(self.path, name, &format!("{:x}-{step}", self.token));
        let mut header_bytes = 0;
        if let Some(folder) = &self.folder {
            // The model's files are written first, so that a checkpoint always has the tokenizer that a resumed run
            // needs.
            if let Some(files) = self.run.files.model.as_ref().filter(|_| !self.has_written_model_files) {
                for (name, content) in files.exported(self.tensors.export.dtype) {
                    folder.write_if_changed(name, &content)?;
                }
                self.has_written_model_files = true;
            }
            header_bytes = header(&vec![0; layout.tensors.len()])?.len() as u64;
            staged.create(header_bytes + layout.bytes)?;
        }
        self.current = Some((staged.clone(), step));
        let header_bytes = self.rank.all_gather_value(&header_bytes)?[0];
        let mut writer = PieceWriter::open(staged, layout, header_bytes, step);
        let snapshot = self.read_pieces(executor, &pieces, &mut writer)?;

        let rank = self.rank.rank();
        let writers = if self.is_shared { self.rank.size() } else { 1 };
        let give_up_at = self.give_up_at.clone();
        let publication =
            self.folder.clone().map(|folder| Publication { folder, writers, header, commit, give_up_at });
        let is_streamed = snapshot.is_none();
        let delay = self.run.writer_delay;
        if rank < writers {
            self.spawn(move || {
                std::thread::sleep(delay);
                let mut values: &[f32] = snapshot.as_deref().map_or(&[], bytemuck::cast_slice);
                for Piece { tensor, region, .. } in pieces {
                    if let Some(values) = values.split_off(..region.elements()) {
                        writer.write(tensor, region, values);
                    }
                }
                let published = match publication {
                    Some(publication) => writer.publish(publication),
                    None => writer.sync_and_write_receipt(rank).map(|()| false),
                };
                WriterOutcome { snapshot, published }
            })?;
        }
        if is_streamed { self.finish() } else { self.rank.barrier() }
    }

    /// Takes this rank's pieces off the device. It returns a snapshot of them if it has room for one, and otherwise gives
    /// them to a writer as they come.
    fn read_pieces(
        &mut self,
        executor: &mut dyn Executor,
        pieces: &[Piece],
        writer: &mut PieceWriter,
    ) -> Result<Option<MmapMut>> {
        if let Some(mut snapshot) = self.snapshot.take() {
            let mut start = 0;
            for Piece { region, view, .. } in pieces {
                let bytes = &mut snapshot[start..][..4 * region.elements()];
                executor.read_into(*view, bytes)?;
                start += bytes.len();
            }
            return Ok(Some(snapshot));
        }
        if !self.is_shared {
            gather(self.rank, executor, pieces, |_, tensor, region, values| {
                writer.write(tensor, region, values)
            })?;
            return Ok(None);
        }
        let mut values = Vec::new();
        for round in in_rounds(self.rank, pieces, ROUND_BYTES)? {
            for Piece { tensor, region, view } in round {
                values.resize(values.len().max(region.elements()), 0.0);
                let values = &mut values[..region.elements()];
                executor.read_into(view, bytemuck::cast_slice_mut(values))?;
                writer.write(tensor, region, values);
            }
            self.rank.barrier()?;
        }
        Ok(None)
    }

    /// Waits at most so long for this rank's thread, and reports a file that it has published. Returns whether a save
    /// has failed here, which [`Self::finish`] then tells every rank.
    pub fn poll(&mut self, timeout: Duration) -> bool {
        let outcome = match self.thread.as_ref().map(|thread| thread.recv_timeout(timeout)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return self.failure.is_some(),
            Some(Err(RecvTimeoutError::Disconnected)) => WriterOutcome {
                snapshot: None,
                published: Err(error!(Failed, "the thread that saves panicked")),
            },
            Some(Ok(outcome)) => outcome,
        };
        self.thread = None;
        self.snapshot = outcome.snapshot;
        match (outcome.published, &self.current) {
            (Ok(true), Some((staged, step))) => {
                (self.listener)(RunEvent::Saved { path: staged.destination(), step: *step })
            }
            (Ok(_), _) => {}
            (Err(failure), _) => self.failure = Some(failure),
        }
        self.failure.is_some()
    }

    /// Waits until no rank is writing. If any rank's writer failed, it fails on every rank.
    pub fn finish(&mut self) -> Result<()> {
        loop {
            self.poll(POLL_INTERVAL);
            let own = (self.thread.is_some(), self.failure.as_ref().map(Error::to_string));
            let all = self.rank.all_gather_value(&own)?;
            let failure =
                all.iter().enumerate().find_map(|(rank, (_, failure))| Some((rank, failure.as_ref()?)));
            if failure.is_some() {
                self.give_up_at.get_or_init(Instant::now);
            }
            if all.iter().all(|(is_writing, _)| !is_writing) {
                return failure.map_or(Ok(()), |(rank, message)| match rank == self.rank.rank() {
                    true => Err(error!(Failed, "{message}")),
                    false => Err(error!(Failed, "rank {rank} could not save: {message}")),
                });
            }
        }
    }
}

impl Drop for Saver<'_> {
    /// A run that fails lets its save end, if it can, and leaves no temporary file.
    fn drop(&mut self) {
        self.give_up_at.get_or_init(|| Instant::now() + GRACE);
        self.poll(Duration::MAX);
        if let Some((staged, _)) = self.current.as_ref().filter(|_| self.folder.is_some()) {
            staged.discard();
        }
    }
}

/// One save of one file, as one rank sees it.
struct FileSave {
    name: &'static str,
    step: u64,
    layout: Arc<TensorLayout>,
    pieces: Vec<Piece>,
    header: HeaderMaker,
    commit: Commit,
}
