//! The names of a stack's weights: ours, and Hugging Face's for the same parts of a Llama-style model.

use super::{Block, Stack};
use crate::model::arch::ModuleImport;
use crate::model::layers::mlp::ProjectionNames;

/// A way to name a block's weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NamingScheme {
    /// In our checkpoints and exports.
    Ours,
    /// In a Hugging Face causal language model.
    HuggingFace,
    /// In a Hugging Face model that has no head, and so no `model.` in front.
    HuggingFaceBase,
    /// In the files of Mixtral, which has its own names for a layer's experts.
    Mixtral,
}

/// The names in one block, or in one of its experts.
pub(super) struct BlockNames {
    scheme: NamingScheme,
    /// What every name in the block starts with.
    block: String,
    /// What the names in its function `f` start with.
    function: String,
}

impl BlockNames {
    pub fn new(scheme: NamingScheme, layer: usize) -> Self {
        let block = match scheme {
            NamingScheme::Ours | NamingScheme::HuggingFaceBase => format!("layers.{layer}."),
            NamingScheme::HuggingFace | NamingScheme::Mixtral => format!("model.layers.{layer}."),
        };
        let function = match scheme {
            NamingScheme::Ours => block.clone(),
            NamingScheme::HuggingFace | NamingScheme::HuggingFaceBase => format!("{block}mlp."),
            NamingScheme::Mixtral => format!("{block}block_sparse_moe."),
        };
        Self { scheme, block, function }
    }

    /// The full name of a weight in the function `f`.
    pub fn inside(&self, name: &str) -> String {
        format!("{}{name}", self.function)
    }

    pub fn projections(&self) -> ProjectionNames {
        let names = if self.scheme == NamingScheme::Mixtral {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
        };
        let [gate, up, down] = names.map(|name| self.inside(&format!("{name}.weight")));
        ProjectionNames { gate, up, down }
    }

    pub fn expert(&self, expert: usize) -> Self {
        Self {
            scheme: self.scheme,
            block: self.block.clone(),
            function: self.inside(&format!("experts.{expert}.")),
        }
    }

    pub fn router(&self) -> String {
        self.inside(if self.scheme == NamingScheme::Ours { "router.weight" } else { "gate.weight" })
    }

    /// The name of the norm's gain.
    pub fn gain(&self) -> String {
        let norm = if self.scheme == NamingScheme::Ours { "norm" } else { "post_attention_layernorm" };
        format!("{}{norm}.weight", self.block)
    }
}

impl Stack {
    /// The names in each feed-forward network of one of our blocks: its experts, or else the block itself.
    fn networks(&self, layer: usize) -> Vec<BlockNames> {
        let block = BlockNames::new(NamingScheme::Ours, layer);
        if self.block == Block::Moe {
            (0..self.experts).map(|expert| block.expert(expert)).collect()
        } else {
            vec![block]
        }
    }

    /// The names of the matrices whose outputs are added to the residual stream.
    pub fn residual_projections(&self) -> impl Iterator<Item = String> {
        let layers = 0..if self.bare { 0 } else { self.layers };
        layers.flat_map(|layer| self.networks(layer)).map(|names| names.projections().down)
    }

    /// Where the weights of the block `layer` are, in a file in which it is the layer `file_layer`.
    pub(super) fn block_import(&self, layer: usize, file_layer: usize) -> ModuleImport {
        let ours = self.block_weights(layer, &BlockNames::new(NamingScheme::Ours, layer), 0);
        let mut weights: Vec<_> = ours.into_iter().map(|weight| (weight, Vec::new())).collect();
        let mut exclusive_prefixes = Vec::new();
        for network in self.networks(file_layer) {
            exclusive_prefixes
                .extend(["gate_proj.", "up_proj.", "down_proj."].map(|name| network.inside(name)));
        }
        let mixtral = (self.block == Block::Moe).then_some(NamingScheme::Mixtral);
        for scheme in [NamingScheme::Ours, NamingScheme::HuggingFace, NamingScheme::HuggingFaceBase]
            .into_iter()
            .chain(mixtral)
        {
            let names = BlockNames::new(scheme, file_layer);
            for ((_, candidates), named) in weights.iter_mut().zip(self.block_weights(layer, &names, 0)) {
                candidates.push(named.name);
            }
            // All that Hugging Face keeps under `mlp.` is part of the block: a shared expert, say, or a router's bias.
            exclusive_prefixes.extend((scheme != NamingScheme::Ours).then_some(names.function));
        }
        ModuleImport { weights, exclusive_prefixes }
    }
}
