//! Weights to start from: our export, or the feed-forward layers of a Hugging Face Llama-style checkpoint.

use crate::Result;
use crate::error::{error, require};
use crate::files::{Array, Tensors, listed, map};
use crate::model::{Block, Weight};
use serde::Deserialize;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// What a folder is searched for, in this order.
const FILES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
const MAX_INDEX: usize = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// One file, or several and their index. A shard is opened only if a tensor of it is asked for.
pub struct Pretrained {
    path: PathBuf,
    /// Each tensor's file.
    places: BTreeMap<String, PathBuf>,
    files: BTreeMap<PathBuf, Tensors>,
}

impl Pretrained {
    /// A .safetensors file, an index, or a folder with either under its usual name.
    pub fn open(given: &Path) -> Result<Self> {
        let looks_like_a_name = given.is_relative() && given.iter().count() == 2 && !given.exists();
        require!(
            !looks_like_a_name || given.parent().is_some_and(Path::exists),
            "{0} does not exist. If it is a model on the Hugging Face hub, run `hf download {0} --local-dir DIR` \
             and give that folder",
            given.display()
        );
        let inside = FILES.iter().map(|name| given.join(name)).find(|path| path.exists());
        require!(
            inside.is_some() || !given.is_dir(),
            "the folder {} has neither {} nor {}",
            given.display(),
            FILES[0],
            FILES[1]
        );
        let path = inside.unwrap_or(given.into());
        if path.extension().is_some_and(|extension| extension == "json") {
            let text = map(&path)?;
            let name = path.display();
            require!(
                text.len() <= MAX_INDEX,
                "{name} is too large for an index: the limit is {MAX_INDEX} bytes"
            );
            let Index { weight_map } = serde_json::from_slice(&text)
                .map_err(|cause| error!(Input, "{name} is not the index of a sharded checkpoint: {cause}"))?;
            let places =
                weight_map.into_iter().map(|(name, file)| (name, path.with_file_name(file))).collect();
            return Ok(Self { path, places, files: BTreeMap::new() });
        }
        let tensors = Tensors::open(&path)?;
        let places = tensors.names().into_iter().map(|name| (name, path.clone())).collect();
        Ok(Self { files: [(path.clone(), tensors)].into(), places, path })
    }

    /// Refuses weights whose `config.json`, if they have one, names another activation than the block's.
    pub fn check_activation(&self, block: Block) -> Result<()> {
        let path = self.path.with_file_name("config.json");
        if !path.exists() {
            return Ok(());
        }
        let config: serde_json::Value = serde_json::from_slice(&map(&path)?)
            .map_err(|cause| error!(Input, "{} is not JSON: {cause}", path.display()))?;
        let ours: &[&str] = if block == Block::Mlp { &["gelu"] } else { &["silu", "swish"] };
        let theirs = ["hidden_activation", "hidden_act"].into_iter().find_map(|key| config[key].as_str());
        match theirs.filter(|theirs| !ours.contains(theirs)) {
            Some(theirs) => Err(error!(
                Input,
                "{} names the activation {theirs}, and this --model has {}. To take the weights anyway, move that file",
                path.display(),
                ours[0]
            )),
            None => Ok(()),
        }
    }

    /// The values for a weight of layer `n`, from the checkpoint's layer `first_layer + n`.
    pub fn find(&mut self, weight: &Weight, first_layer: usize) -> Result<Array> {
        let names = spellings(&weight.name, first_layer);
        let Some((name, file)) = names.iter().find_map(|name| self.places.get_key_value(name)) else {
            return Err(error!(
                Input,
                "{} has none of {} among its {}: check --model, --layers, --bare and --init-layer",
                self.path.display(),
                names.join(", "),
                listed(&self.places.keys().cloned().collect::<Vec<_>>())
            ));
        };
        let array = match self.files.entry(file.clone()) {
            Entry::Occupied(open) => open.get().get(name),
            Entry::Vacant(place) => place.insert(Tensors::open(file)?).get(name),
        }?;
        require!(
            array.shape == weight.shape(),
            "{} has the shape {:?}, and the flags ask for {:?}: check --d-model, --hidden and --experts",
            array.name,
            array.shape,
            weight.shape()
        );
        Ok(array)
    }

    /// A tensor that belongs to the same blocks as these weights, and that leaving out would change what they mean.
    pub fn left_out(&self, weights: &[Weight], first_layer: usize) -> Option<&str> {
        let taken: BTreeSet<String> =
            weights.iter().flat_map(|weight| spellings(&weight.name, first_layer)).collect();
        let ups = taken.iter().filter_map(|name| name.strip_suffix("up_proj.weight"));
        let others = ["gate_proj.weight", "gate_proj.bias", "up_proj.bias", "down_proj.bias"];
        let mut siblings = ups.flat_map(|prefix| others.map(|other| format!("{prefix}{other}")));
        let sibling = siblings
            .find_map(|name| Some(self.places.get_key_value(&name).filter(|_| !taken.contains(&name))?.0));
        // All that Hugging Face keeps under `mlp.` is part of the block: a shared expert, say, or a router's bias.
        let modules: BTreeSet<&str> =
            taken.iter().filter_map(|name| Some(&name[..name.find(".mlp.")? + ".mlp.".len()])).collect();
        let mut inside = modules.into_iter().flat_map(|module| {
            let names = self.places.range(module.to_owned()..).map(|(name, _)| name);
            names.take_while(move |name| name.starts_with(module))
        });
        sibling.or_else(|| inside.find(|name| !taken.contains(*name))).map(String::as_str)
    }
}

/// Our name for a weight, and Hugging Face's for a causal model and for one with no head.
fn spellings(name: &str, first_layer: usize) -> [String; 3] {
    let (layer, part) = name.trim_start_matches("layers.").split_once('.').unwrap_or_default();
    let layer = first_layer.saturating_add(layer.parse().unwrap_or(0));
    let theirs = match part {
        "norm.weight" => "post_attention_layernorm.weight".into(),
        "router.weight" => "mlp.gate.weight".into(),
        _ => format!("mlp.{part}"),
    };
    [
        format!("layers.{layer}.{part}"),
        format!("model.layers.{layer}.{theirs}"),
        format!("layers.{layer}.{theirs}"),
    ]
}
