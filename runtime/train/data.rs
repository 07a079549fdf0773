//! What the loop asks of a run's data, and a stack's data: a row of inputs and a row of targets for each token.

use super::DataFiles;
use crate::Result;
use crate::error::require;
use crate::files::{Array, Region, open_array};
use crate::model::{Feed, TokenRows};
use rayon::prelude::*;
use std::ops::Range;
use twox_hash::XxHash64;

/// Data is hashed in chunks of this many numbers, and of at most so many chunks, so that a start stays quick however
/// large the data is.
const HASHED_CHUNK_ELEMENTS: u64 = 1 << 16;
const HASHED_CHUNKS: u64 = 1 << 10;

/// What a checkpoint records of a run's data, so that a resumed run recognises the data under any path.
#[derive(Clone, Debug)]
pub struct DataIdentity {
    /// The samples of an epoch.
    pub samples: u64,
    /// The name of each part of the data for messages, and the hash of its content.
    pub parts: Vec<(String, u64)>,
}

/// The hash of a list of items that have `width` numbers each. `read` gives a range of the items. Of a long list it takes
/// evenly spaced chunks, the first and the last among them.
pub(super) fn sampled_hash<T: bytemuck::Pod>(
    items: u64,
    width: u64,
    read: impl Fn(Range<u64>) -> Result<Vec<T>> + Sync,
) -> Result<u64> {
    let each = HASHED_CHUNK_ELEMENTS.div_ceil(width);
    let chunks = items.div_ceil(each);
    let taken = chunks.min(HASHED_CHUNKS);
    let of_chunk = |index: u64| {
        let first = index * (chunks - 1) / (taken - 1).max(1) * each;
        Ok(XxHash64::oneshot(0, bytemuck::cast_slice(&read(first..items.min(first + each))?)))
    };
    let hashes: Vec<u64> = (0..taken).into_par_iter().map(of_chunk).collect::<Result<_>>()?;
    Ok(XxHash64::oneshot(items, bytemuck::cast_slice(&hashes)))
}

/// A list of samples, each a stack's row or a language model's sequence. A position in it is all that a checkpoint
/// needs in order to go on under any layout.
pub trait TrainingData: Send + Sync {
    /// The samples of an epoch.
    fn samples(&self) -> u64;

    /// The position so many samples after `position`.
    fn advance(&self, position: u64, samples: u128) -> u64;

    /// Fills a rank's feed with its part of the `count` samples from `position` on. Returns how many targets they
    /// have, on all ranks.
    fn fill(&self, feeds: &[Feed], position: u64, count: u64, bytes: &mut [u8]) -> Result<u64>;
}

/// Two matrices of one shape, with at least one row.
pub struct Dataset {
    pub inputs: Array,
    pub targets: Array,
}

impl Dataset {
    pub fn open(files: &DataFiles, d_model: u64) -> Result<Self> {
        let open = |path| {
            let array = open_array(path)?;
            let Array { name, shape, .. } = &array;
            require!(
                array.cols() == d_model && !shape.is_empty(),
                "{name} has the wrong width: its shape is {shape:?}, and the last length must be the {d_model} of --d-model"
            );
            require!(array.rows() > 0, "{name} has no rows: its shape is {shape:?}");
            Ok(array)
        };
        let inputs = open(&files.inputs)?;
        let targets = open(&files.targets)?;
        require!(
            inputs.rows() == targets.rows(),
            "{} has {} rows and {} has {}: each row needs one target",
            inputs.name,
            inputs.rows(),
            targets.name,
            targets.rows()
        );
        // Rows are paired in order, which suits a flattened array, and not one whose dimensions are in another order.
        let [input_dims, target_dims] = [&inputs, &targets].map(|array| {
            Vec::from_iter(array.shape[..array.shape.len() - 1].iter().filter(|&&length| length > 1))
        });
        require!(
            input_dims == target_dims || input_dims.len() < 2 || target_dims.len() < 2,
            "{} has the shape {:?} and {} has {:?}, so their rows would be paired wrongly: save them in one shape",
            inputs.name,
            inputs.shape,
            targets.name,
            targets.shape
        );
        Ok(Self { inputs, targets })
    }

    /// The data's row count and hashes. They depend on the values alone, and not on the files' formats.
    pub fn identity(&self) -> Result<DataIdentity> {
        let part = |array: &Array| {
            let whole = Region::whole(array.rows(), array.cols());
            let read = |rows: Range<u64>| Ok(array.read(whole.slice_rows(rows.start, rows.end - rows.start)));
            Ok((array.name.clone(), sampled_hash(whole.rows, whole.cols, read)?))
        };
        let parts = [&self.inputs, &self.targets].into_iter().map(part).collect::<Result<_>>()?;
        Ok(DataIdentity { samples: self.rows(), parts })
    }

    pub fn rows(&self) -> u64 {
        self.inputs.rows()
    }

    /// The first of `count` rows from `position` on that is not finite in f32, and the name of its array.
    pub fn first_not_finite(&self, position: u64, count: u64) -> Option<(u64, &str)> {
        (position..position + count.min(self.rows())).map(|row| row % self.rows()).find_map(|row| {
            let is_bad = |array: &&Array| {
                array
                    .read(Region { first_row: row, ..Region::whole(1, array.cols()) })
                    .iter()
                    .any(|value| !value.is_finite())
            };
            [&self.inputs, &self.targets].into_iter().find(is_bad).map(|array| (row, array.name.as_str()))
        })
    }
}

impl TrainingData for Dataset {
    fn samples(&self) -> u64 {
        self.rows()
    }

    fn advance(&self, position: u64, samples: u128) -> u64 {
        ((u128::from(position) + samples) % u128::from(self.rows())) as u64
    }

    fn fill(&self, feeds: &[Feed], position: u64, count: u64, bytes: &mut [u8]) -> Result<u64> {
        for feed in feeds {
            let (array, TokenRows { first, view }) = match *feed {
                Feed::Inputs(rows) => (&self.inputs, rows),
                Feed::Targets(rows) => (&self.targets, rows),
                _ => unreachable!("only a stack takes rows of numbers"),
            };
            let out = &mut bytes[view.mat.address as usize..][..view.mat.extent() as usize];
            array.copy(position + first, 0..array.cols(), view.mat.dtype, out);
        }
        Ok(count)
    }
}
