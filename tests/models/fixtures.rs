//! Files for the command to read, and readers for what it writes.

use crate::ranks::{runtime, succeeds};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpweave::program::DType;
use warpweave::values::decode;

/// A folder that commands run in.
pub struct WorkDir(tempfile::TempDir);

impl WorkDir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// What a command that succeeds prints on standard error.
    pub fn notes(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// A `runtime` command that runs in this folder. It runs on the CPU, unless the line names a device.
    pub fn command(&self, line: &str) -> Command {
        let mut command = runtime(line);
        command.current_dir(self.0.path());
        if !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command
    }

    pub fn train(&self, flags: &str) -> String {
        succeeds(&mut self.command(&format!("train {flags}")))
    }

    /// Random `x.npy` and `y.npy`, and their values.
    pub fn put_data(&self, rows: usize, cols: usize) -> [Vec<f32>; 2] {
        [("x.npy", 1), ("y.npy", 2)].map(|(name, seed)| {
            let values = random(seed, rows * cols);
            self.put(name, npy("<f4", &[rows, cols], bytemuck::cast_slice(&values)));
            values
        })
    }

    /// A column of a folder's `metrics.csv`.
    pub fn column(&self, folder: &str, name: &str) -> Vec<f64> {
        let mut reader = csv::Reader::from_path(self.path(folder).join("metrics.csv")).unwrap();
        let rows = reader.deserialize::<BTreeMap<String, String>>();
        rows.map(|row| row.unwrap()[name].parse().unwrap()).collect()
    }
}

pub fn random(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u64).map(|index| gpu_kernels::random::normal(seed, 0, index)).collect()
}

/// The bytes of a `.npy` file in C order.
pub fn npy(descr: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    npy_in_order(descr, ArrayOrder::C, shape, data)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArrayOrder {
    C,
    Fortran,
}

pub fn npy_in_order(descr: &str, order: ArrayOrder, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let order = if order == ArrayOrder::Fortran { "True" } else { "False" };
    let shape = shape.iter().map(|length| format!("{length}, "));
    let shape: String = shape.collect();
    npy_with(&format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}  \n"), data)
}

pub fn npy_with(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

pub fn safetensors<'a>(tensors: impl IntoIterator<Item = (&'a str, Dtype, Vec<usize>, &'a [u8])>) -> Vec<u8> {
    let view = |(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape, bytes).unwrap());
    safetensors::serialize(tensors.into_iter().map(view), None).unwrap()
}

/// Each f32 tensor's shape and values, as the format's own crate reads them.
pub fn load(path: &Path) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
    let bytes = std::fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.shape().to_vec(), decode(DType::F32, view.data())))).collect()
}

/// A file's `__metadata__`.
pub fn all_metadata(path: &Path) -> BTreeMap<String, String> {
    let (_, metadata) = SafeTensors::read_metadata(&std::fs::read(path).unwrap()).unwrap();
    metadata.metadata().clone().unwrap().into_iter().collect()
}

/// An entry of a file's `__metadata__`.
pub fn metadata(path: &Path, key: &str) -> String {
    all_metadata(path)[key].clone()
}

/// Panics unless every element is within `bound` times the largest that is expected.
#[track_caller]
pub fn assert_near_largest<A: Copy + Into<f64>, B: Copy + Into<f64>>(
    name: &str,
    actual: &[A],
    expected: &[B],
    bound: f64,
) {
    assert_eq!(actual.len(), expected.len(), "{name}");
    let largest = expected.iter().fold(0.0, |largest, &value| value.into().abs().max(largest));
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let actual: f64 = actual.into();
        let expected: f64 = expected.into();
        assert!((actual - expected).abs() <= bound * largest, "{name}[{index}] is {actual}, not {expected}");
    }
}
