//! One rank's work on one file: it writes its pieces and syncs them, and rank 0 then publishes the file. Nothing here
//! touches a device or a communicator, so it can run beside the steps.

use crate::error::error;
use crate::files::{Folder, Region, StagedFile, TensorLayout, checksum};
use crate::train::transfer::all_finite;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// The longest that rank 0 sleeps between two looks for a receipt.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What a rank has written and synced.
#[derive(Default, Serialize, Deserialize)]
struct Receipt {
    elements: u64,
    /// Its terms of the checksums, by the tensors' numbers.
    checksums: BTreeMap<usize, u64>,
}

impl Receipt {
    fn add(&mut self, tensor: usize, terms: u64) {
        let sum = self.checksums.entry(tensor).or_default();
        *sum = sum.wrapping_add(terms);
    }
}

/// Writes pieces of tensors at their places in a staged file.
pub(super) struct PieceWriter {
    staged: StagedFile,
    layout: Arc<TensorLayout>,
    header_bytes: u64,
    step: u64,
    /// The open file, or the first error, after which pieces are dropped. So a rank that cannot write still takes part
    /// in the collectives, until all ranks have learnt of the error.
    file: Result<File>,
    receipt: Receipt,
}

impl PieceWriter {
    pub fn open(staged: StagedFile, layout: Arc<TensorLayout>, header_bytes: u64, step: u64) -> Self {
        Self { file: staged.open(), staged, layout, header_bytes, step, receipt: Receipt::default() }
    }

    pub fn write(&mut self, tensor: usize, region: Region, values: &[f32]) {
        if let Err(failure) = self.try_write(tensor, region, values) {
            self.file = Err(failure);
        }
    }

    fn try_write(&mut self, tensor: usize, region: Region, values: &[f32]) -> Result<()> {
        let file = self.file.as_ref().map_err(Error::clone)?;
        let entry = &self.layout.tensors[tensor];
        if !all_finite(values) {
            let path = self.staged.destination().display();
            return Err(error!(
                Failed,
                "step {} left {} not finite, so {path} is as it was", self.step, entry.name
            ));
        }
        let terms = region.runs(entry.cols(), values).map(|(first, run)| checksum(first, run));
        self.receipt.add(tensor, terms.fold(0, u64::wrapping_add));
        self.receipt.elements += values.len() as u64;
        self.staged.check(self.layout.write_region(file, self.header_bytes, tensor, region, values))
    }

    /// Syncs this rank's pieces and writes its receipt. Every writer but rank 0's ends with this.
    pub fn sync_and_write_receipt(self, rank: usize) -> Result<()> {
        self.staged.check(self.file?.sync_all())?;
        let receipt = postcard::to_stdvec(&self.receipt).map_err(std::io::Error::other);
        self.staged.write_receipt(rank, &self.staged.check(receipt)?)
    }

    /// Ends rank 0's work: waits for the other writers' receipts, writes the header, and puts the file in place. Returns
    /// whether it did so before it had to give up.
    pub fn publish(mut self, publication: Publication) -> Result<bool> {
        let file = self.file.as_ref().map_err(Error::clone)?;
        let staged = &self.staged;
        staged.check(file.sync_data())?;
        for rank in 1..publication.writers {
            let Some(receipt) = wait_for_receipt(staged, rank, &publication.give_up_at)? else {
                return Ok(false);
            };
            self.receipt.elements += receipt.elements;
            receipt.checksums.into_iter().for_each(|(tensor, terms)| self.receipt.add(tensor, terms));
        }
        let Receipt { elements, checksums } = self.receipt;
        if elements * self.layout.dtype.bytes() != self.layout.bytes
            || checksums.len() != self.layout.tensors.len()
        {
            return Err(error!(
                Failed,
                "the ranks' pieces do not make up {}",
                staged.destination().display()
            ));
        }
        let header = (publication.header)(&Vec::from_iter(checksums.into_values()))?;
        assert_eq!(header.len() as u64, self.header_bytes, "a header's length depends on no checksum");
        staged.check(file.write_all_at(&header, 0).and_then(|()| file.sync_all()))?;
        (publication.commit)(staged, &publication.folder).map(|()| true)
    }
}

/// Makes a file's header from its tensors' checksums.
pub(super) type HeaderMaker = Box<dyn Fn(&[u64]) -> Result<Vec<u8>> + Send>;
/// Puts a complete file in place.
pub(super) type Commit = Box<dyn Fn(&StagedFile, &Folder) -> Result<()> + Send>;

/// What rank 0 needs in order to publish a file.
pub(super) struct Publication {
    pub folder: Arc<Folder>,
    /// The ranks below this number write.
    pub writers: usize,
    pub header: HeaderMaker,
    pub commit: Commit,
    /// Set once a receipt may never come, because a rank has failed.
    pub give_up_at: Arc<OnceLock<Instant>>,
}

fn wait_for_receipt(
    staged: &StagedFile,
    rank: usize,
    give_up_at: &OnceLock<Instant>,
) -> Result<Option<Receipt>> {
    let began = Instant::now();
    loop {
        if let Some(bytes) = staged.read_receipt(rank)? {
            return staged.check(postcard::from_bytes(&bytes).map_err(std::io::Error::other)).map(Some);
        }
        if give_up_at.get().is_some_and(|&time| Instant::now() >= time) {
            return Ok(None);
        }
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_micros(200), LONGEST_PAUSE));
    }
}
