//! Runs one kernel on matrices that a test makes up, and proves that it wrote nowhere else.

use crate::float64::{self, HostMatrix};
use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use warpweave::cuda::launcher::{Launcher, Tuning};
use warpweave::cuda::memory::DeviceMemory;
use warpweave::cuda::{Gpu, SmPartition};
use warpweave::program::kernels::HostMemory;
use warpweave::program::{Access, DType, Epilogue, Function, Kernel, Mat, View};
use warpweave::values::{encode, round};

pub const FLOATS: [DType; 2] = [DType::F32, DType::Bf16];
pub const FUNCTIONS: [Function; 6] = [
    Function::Store,
    Function::Add,
    Function::Gelu,
    Function::GeluBackward,
    Function::SwiGlu,
    Function::SwiGluBackward,
];

/// Locks the GPU, so that only one test of this process uses it at a time.
pub fn gpu_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Device {
    pub launcher: Launcher,
    pub partition: SmPartition,
    _turn: MutexGuard<'static, ()>,
}

impl Device {
    pub fn open() -> Self {
        let _turn = gpu_turn();
        let partition = SmPartition::whole(&Gpu::open(0).unwrap()).unwrap();
        let launcher = Launcher::new(
            &partition.gpu,
            &partition.streams[0],
            partition.multiprocessors,
            Duration::from_secs(5),
        )
        .unwrap();
        Self { launcher, partition, _turn }
    }

    /// Runs a kernel on memory that outlives the call, and returns the variants that it took.
    pub fn run(&self, kernel: &Kernel<Mat>, budget: u32) -> Vec<&'static str> {
        let launches = self.launcher.prepare(kernel, 0, budget).unwrap();
        // SAFETY: `expired` waits for the stream.
        launches.iter().for_each(|launch| unsafe { launch.enqueue(&self.partition.streams[0]) }.unwrap());
        let names: Vec<_> = launches.iter().map(|launch| launch.variant.name).collect();
        assert_eq!(
            self.launcher.expired(&self.partition.streams[0]).map_err(|e| e.to_string()),
            Ok(None),
            "{names:?} {kernel:?}"
        );
        names
    }
}

/// How matrices lie in their buffers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placing {
    Dense,
    /// Rows are aligned, with NaN between them.
    Padded,
    /// The first element is one off, and the stride is odd.
    Unaligned,
}

pub struct Rig {
    pub device: Option<Device>,
    pub placing: Placing,
    /// The most multiprocessors that a kernel may use.
    pub budget: u32,
    /// The variants that have run.
    pub launched: BTreeSet<&'static str>,
    last: Vec<&'static str>,
    buffers: Vec<Vec<u8>>,
    random: rand_mt::Mt,
}

impl Rig {
    pub fn cpu() -> Self {
        Self {
            device: None,
            placing: Placing::Dense,
            budget: u32::MAX,
            launched: BTreeSet::new(),
            last: Vec::new(),
            buffers: Vec::new(),
            random: rand_mt::Mt::new(1),
        }
    }

    pub fn gpu() -> Self {
        Self { device: Some(Device::open()), ..Self::cpu() }
    }

    pub fn tune(&mut self, tuning: Tuning) {
        self.device.iter_mut().for_each(|device| device.launcher.tuning = tuning);
    }

    /// Frees every matrix.
    pub fn clear(&mut self) {
        self.buffers.clear();
    }

    /// What last ran, for messages.
    pub fn context(&self) -> String {
        format!(
            "{:?} {:?} {:?}",
            self.last,
            self.placing,
            self.device.as_ref().map(|device| device.launcher.tuning)
        )
    }

    /// A random number below `limit`.
    pub fn below(&mut self, limit: u32) -> u32 {
        self.random.next_u32() % limit
    }

    /// A matrix of NaN.
    pub fn blank(&mut self, dtype: DType, [rows, cols]: [u64; 2]) -> View {
        let (address, stride) = match self.placing {
            Placing::Dense => (0, cols),
            Placing::Padded => (16, cols.next_multiple_of(8) + 8),
            Placing::Unaligned => (dtype.bytes(), (cols + 1) | 1),
        };
        let mat = Mat { address, rows, cols, stride, dtype };
        self.buffers.push(vec![0xff; (address + mat.extent()).next_multiple_of(4) as usize]);
        View { buffer: self.buffers.len() - 1, mat }
    }

    /// A dense row of NaN.
    pub fn list(&mut self, dtype: DType, count: u64) -> View {
        self.blank(dtype, [1, count])
    }

    /// A dense matrix of one number, however the others are placed.
    pub fn dense(&mut self, dtype: DType, [rows, cols]: [u64; 2], value: f32) -> View {
        self.buffers.push(encode(dtype, &vec![value; (rows * cols).next_multiple_of(2) as usize]));
        View { buffer: self.buffers.len() - 1, mat: Mat::dense(0, dtype, rows, cols) }
    }

    pub fn set(&mut self, view: View, values: &[f32]) {
        for (row, values) in (0..).zip(values.chunks(view.mat.cols.max(1) as usize)) {
            let bytes = encode(view.mat.dtype, values);
            self.buffers[view.buffer][view.mat.at(row, 0) as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
    }

    pub fn given(&mut self, dtype: DType, shape: [u64; 2], values: &[f32]) -> View {
        let view = self.blank(dtype, shape);
        self.set(view, values);
        view
    }

    /// Whole numbers from -3 to 3, whose sums of products are exact.
    pub fn integers(&mut self, dtype: DType, shape: [u64; 2]) -> View {
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| self.below(7) as f32 - 3.0).collect();
        self.given(dtype, shape, &values)
    }

    /// Numbers from `-size` to `size`.
    pub fn reals(&mut self, dtype: DType, shape: [u64; 2], size: f32) -> View {
        let values: Vec<f32> = (0..shape[0] * shape[1])
            .map(|_| self.random.next_u32() as i32 as f32 / 2f32.powi(31) * size)
            .collect();
        self.given(dtype, shape, &values)
    }

    /// An epilogue with random inputs, a bias and a second output.
    pub fn full_epilogue(&mut self, function: Function, dtype: DType, shape: [u64; 2]) -> Epilogue<View> {
        let extras = true;
        self.epilogue(function, dtype, shape, extras)
    }

    /// An epilogue with random inputs. With `extras` it also has a bias and a second output.
    pub fn epilogue(
        &mut self,
        function: Function,
        dtype: DType,
        shape: [u64; 2],
        extras: bool,
    ) -> Epilogue<View> {
        let inputs: Vec<View> = (0..function.inputs()).map(|_| self.reals(dtype, shape, 4.0)).collect();
        let second = (extras || function == Function::SwiGluBackward).then(|| self.blank(dtype, shape));
        let bias = extras.then(|| self.reals(dtype, [1, shape[1]], 1.0));
        Epilogue { second, bias, ..Epilogue::new(function, self.blank(dtype, shape), &inputs) }
    }

    pub fn host(&self, view: View) -> HostMatrix<'_> {
        HostMatrix(view.mat, &self.buffers[view.buffer])
    }

    pub fn read(&self, view: View) -> Vec<f64> {
        self.host(view).values()
    }

    /// Checks that an epilogue holds its function of `values`, to within its type's rounding.
    pub fn check_epilogue(&self, epilogue: &Epilogue<View>, values: &[f64]) {
        let dtype = epilogue.out.mat.dtype;
        let read = |view: Option<View>| view.map(|view| self.read(view));
        let bias = read(epilogue.bias);
        let [a, b] = epilogue.inputs.map(read);
        let at = |values: &Option<Vec<f64>>, index: usize| {
            values.as_ref().map_or(0.0, |values| values[index % values.len()])
        };
        let results = values.iter().enumerate().map(|(index, &value)| {
            let value = round(dtype, round(dtype, value as f32) + at(&bias, index) as f32);
            float64::apply(epilogue.function, value.into(), at(&a, index), at(&b, index))
        });
        let results: Vec<[f64; 2]> = results.collect();
        let largest = values.iter().fold(1.0, |largest, value| value.abs().max(largest));
        let relative = if dtype == DType::F32 { 2e-6 } else { 1.01 / 256.0 };
        for (which, view) in [Some(epilogue.out), epilogue.second]
            .into_iter()
            .enumerate()
            .filter_map(|(i, view)| Some((i, view?)))
        {
            let expected: Vec<f64> = results.iter().map(|result| result[which]).collect();
            let what = format!("{:?} {} result {which}, {}", epilogue.function, dtype.name(), self.context());
            float64::assert_close(&what, &self.read(view), &expected, relative, 2e-6 * largest);
        }
    }

    /// Runs a kernel, and checks that it changed only its outputs. On the GPU each matrix is an allocation of its own,
    /// so that memcheck sees any access outside it.
    pub fn run(&mut self, kernel: Kernel<View>) {
        self.run_repeatedly(kernel, 0, &[]);
    }

    /// Runs a kernel, and then `repeats` more times, or at most two on the CPU.
    /// Each time it must leave the same bits in `watched`.
    pub fn run_repeatedly(&mut self, kernel: Kernel<View>, repeats: usize, watched: &[View]) {
        let mut views = Vec::new();
        kernel.map(|view, access| views.push((view, access)));
        let used: BTreeSet<usize> = views.iter().map(|(view, _)| view.buffer).collect();
        let mut before = self.buffers.clone();
        let mut bases = vec![0; self.buffers.len()];
        let placed = |bases: &[u64]| {
            kernel.map(|view, _| Mat { address: bases[view.buffer] + view.mat.address, ..view.mat })
        };
        if let Some(device) = &self.device {
            let stream = &device.partition.streams[0];
            let upload = |&buffer: &usize| {
                let memory =
                    DeviceMemory::filled(&device.partition.gpu, stream, before[buffer].len() as u64, 0)
                        .unwrap();
                memory.write(stream, memory.address, &before[buffer]).unwrap();
                bases[buffer] = memory.address;
                (buffer, memory)
            };
            let memories: Vec<_> = used.iter().map(upload).collect();
            self.last = device.run(&placed(&bases), self.budget);
            self.launched.extend(&self.last);
            let download = |(buffer, memory): &(usize, DeviceMemory)| {
                memory.read(stream, memory.address, before[*buffer].len() as u64).unwrap()
            };
            memories.iter().for_each(|entry| self.buffers[entry.0] = download(entry));
            for repeat in 0..repeats {
                device.run(&placed(&bases), self.budget);
                for entry in memories.iter().filter(|entry| watched.iter().any(|view| view.buffer == entry.0))
                {
                    assert!(
                        download(entry) == self.buffers[entry.0],
                        "repeat {repeat} differs: {}",
                        self.context()
                    );
                }
            }
        } else {
            let total = used.iter().fold(0, |end, &buffer| {
                bases[buffer] = end;
                (end + before[buffer].len() as u64).next_multiple_of(16)
            });
            let mut memory = HostMemory::new(total).unwrap();
            used.iter().for_each(|&b| {
                memory.bytes_mut(bases[b], before[b].len() as u64).copy_from_slice(&before[b])
            });
            (placed(&bases)).run_on_cpu(&mut memory).unwrap();
            used.iter()
                .for_each(|&b| self.buffers[b] = memory.bytes(bases[b], before[b].len() as u64).to_vec());
            for repeat in 0..repeats.min(2) {
                placed(&bases).run_on_cpu(&mut memory).unwrap();
                for &View { buffer, .. } in watched {
                    let bytes = memory.bytes(bases[buffer], before[buffer].len() as u64);
                    assert!(*bytes == self.buffers[buffer], "repeat {repeat} differs: {}", self.context());
                }
            }
        }

        for (View { buffer, mat }, _) in
            views.into_iter().filter(|(view, access)| *access == Access::Write && !view.mat.is_empty())
        {
            for row in (0..mat.rows).map(|row| mat.at(row, 0) as usize..mat.at(row, mat.cols) as usize) {
                before[buffer][row.clone()].copy_from_slice(&self.buffers[buffer][row]);
            }
        }
        assert!(
            before == self.buffers,
            "something outside the outputs changed: {} {kernel:?}",
            self.context()
        );
    }
}

/// Runs `case` for each type, placing and shape.
pub fn for_each_shape(rig: &mut Rig, mut case: impl FnMut(&mut Rig, DType, [u64; 2])) {
    for placing in [Placing::Dense, Placing::Padded, Placing::Unaligned] {
        for shape in [[1, 1], [37, 165], [38, 200], [3, 9000], [2100, 24], [0, 8], [8, 0]] {
            for dtype in FLOATS {
                rig.placing = placing;
                rig.clear();
                case(rig, dtype, shape);
            }
        }
    }
}

/// Checks that a matrix holds these numbers, rounded to its type.
#[track_caller]
pub fn assert_rounded(rig: &Rig, view: View, exact: impl IntoIterator<Item = f64>) {
    let expected: Vec<f64> =
        exact.into_iter().map(|value| round(view.mat.dtype, value as f32).into()).collect();
    float64::assert_close(&format!("{:?} {}", view.mat, rig.context()), &rig.read(view), &expected, 0.0, 0.0);
}

/// Checks that a matrix holds these numbers, to within its type's rounding and a few of f32's at their largest.
#[track_caller]
pub fn assert_near(rig: &Rig, view: View, exact: impl IntoIterator<Item = f64>) {
    let expected: Vec<f64> = exact.into_iter().collect();
    let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
    let relative = if view.mat.dtype == DType::Bf16 { 1.01 / 256.0 } else { 0.0 };
    let what = format!("{:?} {}", view.mat, rig.context());
    float64::assert_close(&what, &rig.read(view), &expected, relative, 2e-6 * largest);
}
