//! Tiny models that transformers saved, and what it computed for them. `scripts/record_decoders.py` made them.

use serde::Deserialize;
use serde_json::Value;
use std::path::{Path, PathBuf};
use warpweave::files::TensorFile;
use warpweave::train::ModelFiles;

pub const FAMILIES: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"];
pub const SEQUENCES: u64 = 8;
pub const SEQ_LEN: u64 = 5;
pub const LEARNING_RATE: f32 = 0.25;

/// The files are built in, because the GPU tests run where the source is not.
macro_rules! embedded {
    ($($family:literal),*) => {
        [$(embedded!(@files $family: "config.json", "model.safetensors", "trained.safetensors", "figures.json")),*]
    };
    (@files $family:literal: $($name:literal),*) => {
        ($family, [$(($name, include_bytes!(concat!("../data/decoders/", $family, "/", $name)) as &[u8])),*])
    };
}

#[derive(Deserialize)]
pub struct Figures {
    /// The input tokens of three steps, one sequence after another.
    pub tokens: Vec<u32>,
    /// Each step's loss.
    pub losses: Vec<f64>,
    /// The logits of the first sequence's tokens, under the initial weights.
    pub logits: Vec<f64>,
}

/// One family's model, in a temporary Hugging Face folder.
pub struct Fixture {
    pub family: &'static str,
    folder: tempfile::TempDir,
    pub figures: Figures,
}

impl Fixture {
    pub fn new(family: &'static str) -> Self {
        let all = embedded!("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe");
        let (_, files) = all.into_iter().find(|(name, _)| *name == family).unwrap();
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
        Self { family, folder, figures: serde_json::from_slice(files[3].1).unwrap() }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn open(&self) -> ModelFiles {
        ModelFiles::open(self.folder()).unwrap()
    }

    /// The weights after the three steps.
    pub fn trained(&self) -> TensorFile {
        TensorFile::open(&self.path("trained.safetensors")).unwrap()
    }

    pub fn config(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.path("config.json")).unwrap()).unwrap()
    }

    pub fn set_config(&self, config: &Value) {
        std::fs::write(self.path("config.json"), config.to_string()).unwrap();
    }
}
