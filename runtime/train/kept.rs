//! The earlier checkpoints that `--keep` leaves beside the newest one.

use crate::Result;
use crate::error::error;
use crate::files::{Folder, StagedFile};
use std::io::ErrorKind;
use std::path::Path;

/// The step is padded with zeros, so that the names sort by step and differ from a copy that a user has named.
fn name_of(step: u64) -> String {
    format!("checkpoint-{step:08}.safetensors")
}

fn step_of(name: &str) -> Option<u64> {
    let step = name.strip_prefix("checkpoint-")?.strip_suffix(".safetensors")?.parse().ok()?;
    (name_of(step) == name).then_some(step)
}

/// The steps of a folder's earlier checkpoints, in order.
pub(super) fn steps(folder: &Folder) -> Result<Vec<u64>> {
    let mut steps: Vec<u64> = folder.names()?.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_unstable();
    Ok(steps)
}

/// Refuses `--keep` in a folder that takes no hard link, which the run would otherwise learn at its second save.
pub(super) fn check_links(folder: &Path) -> Result<()> {
    let link = || {
        let scratch = tempfile::tempdir_in(folder)?;
        let file = tempfile::NamedTempFile::new_in(&scratch)?;
        std::fs::hard_link(&file, scratch.path().join("link"))
    };
    link().map_err(|cause| {
        error!(Input, "--keep needs hard links, and {} takes none: {cause}", folder.display())
    })
}

/// The replacement of the checkpoint of `last_step` by that of `step`.
#[derive(Clone, Copy)]
pub(super) struct CheckpointRotation {
    pub last_step: u64,
    pub step: u64,
    /// The value of `--keep`.
    pub keep: Option<u64>,
}

impl CheckpointRotation {
    /// Puts the new checkpoint in place. With `--keep`, the one that it replaces first gets a second name, so the folder is
    /// never without a newest one. The oldest are deleted only afterwards, until `keep` are left in all.
    pub fn commit(self, staged: &StagedFile, folder: &Folder) -> Result<()> {
        let Self { last_step, step, keep: Some(keep) } = self else { return staged.commit(folder) };
        let kept = folder.path(&name_of(last_step));
        // Two errors are expected: `NotFound` at a run's first save, and `AlreadyExists` if an earlier run was killed
        // between its link and its rename.
        if keep > 1
            && last_step < step
            && let Err(cause) = std::fs::hard_link(staged.destination(), &kept)
            && ![ErrorKind::NotFound, ErrorKind::AlreadyExists].contains(&cause.kind())
        {
            return Err(error!(
                Failed,
                "--keep cannot link {} to the last checkpoint: {cause}",
                kept.display()
            ));
        }
        staged.commit(folder)?;
        let earlier = steps(folder)?.into_iter().rev().filter(|&earlier| earlier < step);
        earlier.skip(keep as usize - 1).try_for_each(|step| folder.remove(&name_of(step)))
    }
}
