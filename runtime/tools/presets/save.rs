//! Exporting weights for PyTorch.

use crate::Result;
use crate::files::Folder;
use crate::files::header;
use crate::model::Weight;
use crate::train::EXPORT;

/// Writes each weight whole and in f32.
pub fn save(folder: &Folder, weights: &[Weight], values: &[Vec<f32>]) -> Result<()> {
    let entries: Vec<_> = weights.iter().map(|weight| (weight.name.clone(), weight.shape())).collect();
    let header = header(&entries, &[("format".into(), "pt".into())].into())?;
    folder.write(EXPORT, |file| {
        file.write_all(&header)?;
        values.iter().try_for_each(|values| file.write_all(bytemuck::cast_slice(values)))
    })
}
