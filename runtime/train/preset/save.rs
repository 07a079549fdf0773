//! Exporting weights for PyTorch.

use crate::Result;
use crate::error::error;
use crate::model::Weight;
use crate::report::Folder;
use safetensors::tensor::{Dtype, TensorView};

/// Writes `model.safetensors`, with each weight whole and in f32.
pub fn save(folder: &Folder, weights: &[Weight], values: &[Vec<f32>]) -> Result<()> {
    let view = |(weight, values): (&Weight, _)| {
        let shape = vec![weight.rows as usize, weight.cols as usize];
        Ok((weight.name.clone(), TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?))
    };
    let views: Result<Vec<_>, _> = weights.iter().zip(values.iter().map(Vec::as_slice)).map(view).collect();
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    let bytes = views
        .and_then(|views| safetensors::serialize(views, Some(metadata)))
        .map_err(|cause| error!(Failed, "the weights cannot be exported: {cause}"))?;
    folder.write("model.safetensors", |file| file.write_all(&bytes))
}
