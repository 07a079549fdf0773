//! The other names and layouts that a decoder's weights may have in a Hugging Face checkpoint.

use super::Decoder;
use super::modules::{EMBEDDING, HEAD};
use std::collections::BTreeMap;

/// A tensor in a file that holds a weight.
#[derive(Clone, Debug)]
pub struct TensorPlace {
    pub name: String,
    /// The shape that the tensor must have, if it holds other weights too.
    pub shape: Option<[usize; 3]>,
    /// The weight's first row, with all but the tensor's last dimension flattened.
    pub first_row: u64,
}

impl TensorPlace {
    pub fn whole(name: impl Into<String>) -> Self {
        Self { name: name.into(), shape: None, first_row: 0 }
    }
}

impl Decoder {
    /// For each weight that has one, the second place to look for it. transformers 5 may save a layer's experts in two
    /// tensors, and a tied matrix may be saved under the head's name alone.
    pub fn other_places(&self) -> BTreeMap<String, TensorPlace> {
        let mut places = BTreeMap::new();
        places.extend(self.tied.then(|| (EMBEDDING.into(), TensorPlace::whole(HEAD))));
        for layer in 0..self.layers {
            let Some(experts) = self.experts_of(layer) else { continue };
            let prefix = format!("model.layers.{layer}.mlp.");
            let d_model = self.d_model as usize;
            let hidden = experts.hidden as usize;
            let place = |name: &str, [rows, cols]: [usize; 2], expert: usize, skipped: usize| TensorPlace {
                name: format!("{prefix}experts.{name}"),
                shape: Some([experts.count, rows, cols]),
                first_row: (expert * rows + skipped) as u64,
            };
            places.insert(self.router_name(layer), TensorPlace::whole(format!("{prefix}gate.weight")));
            for expert in 0..experts.count {
                let names = self.expert_names(layer, expert);
                places.insert(names.gate, place("gate_up_proj", [2 * hidden, d_model], expert, 0));
                places.insert(names.up, place("gate_up_proj", [2 * hidden, d_model], expert, hidden));
                places.insert(names.down, place("down_proj", [d_model, hidden], expert, 0));
            }
        }
        places
    }
}
