//! A whole GPU for a benchmark, with cuBLAS, PyTorch and random matrices.

use super::float64::HostMatrix;
use super::harness::{Implementation, implementation};
use super::torch::Torch;
use std::cell::{Cell, RefCell};
use std::time::Duration;
use warpweave::Result;
use warpweave::cuda::driver::cuda_version;
use warpweave::cuda::launcher::{Launch, Launcher, Tuning};
use warpweave::cuda::memory::DeviceMemory;
use warpweave::cuda::stream::{Event, Stream};
use warpweave::cuda::{Gpu, SmPartition};
use warpweave::program::kernels::Normal;
use warpweave::program::{DType, Draw, Kernel, Mat};
use warpweave::tools::cublas::Cublas;

const POOL_BYTES: u64 = 12 << 30;

pub struct BenchGpu {
    pub cublas: Cublas,
    /// PyTorch and its version, if it is installed.
    torch: Option<(Torch, String)>,
    launcher: RefCell<Launcher>,
    /// The memory of all matrices. Its first 1024 bytes stay zero, and serve as the step counter for random numbers.
    pool: DeviceMemory,
    used: Cell<u64>,
    partition: SmPartition,
}

impl BenchGpu {
    pub fn open() -> Result<Self> {
        let partition = SmPartition::whole(&Gpu::open(0)?)?;
        let gpu = &partition.gpu;
        let stream = &partition.streams[0];
        let all = partition.multiprocessors;
        Ok(Self {
            cublas: Cublas::new(gpu, stream, all)?,
            torch: Torch::spawn(&[("pytorch.py", include_str!("../baselines/pytorch.py"))])
                .and_then(|torch| torch.ask("version").map(|version| (torch, version)))
                .inspect_err(|why| println!("PyTorch's rows are skipped: {why}"))
                .ok(),
            launcher: Launcher::new(gpu, stream, all, Duration::from_secs(10))?.into(),
            pool: DeviceMemory::filled(gpu, stream, POOL_BYTES, 0)?,
            used: Cell::new(1024),
            partition,
        })
    }

    /// The hardware and versions, for a result file.
    pub fn describe(&self) -> String {
        let gpu = &self.partition.gpu.properties.name;
        let cuda = cuda_version().unwrap();
        let cublas = self.cublas.version().unwrap();
        let torch = self.torch.as_ref().map_or("none", |(_, version)| version);
        format!(
            "{gpu}; driver for CUDA {cuda}; cuBLAS {cublas}; PyTorch {torch}; Warpweave {}.",
            env!("CARGO_PKG_VERSION")
        )
    }

    pub fn stream(&self) -> &Stream {
        &self.partition.streams[0]
    }

    pub fn multiprocessors(&self) -> u32 {
        self.partition.multiprocessors
    }

    /// Prepares a kernel that occupies this many multiprocessors, on a second stream.
    pub fn holder(&self, kernel: &Kernel<Mat>, multiprocessors: u32) -> Holder<'_> {
        let SmPartition { gpu, streams, .. } = &self.partition;
        let launcher =
            Launcher::new(gpu, &streams[1], self.multiprocessors(), Duration::from_secs(10)).unwrap();
        Holder {
            launches: launcher.prepare(kernel, 0, multiprocessors).unwrap(),
            gpu: self,
            _launcher: launcher,
        }
    }

    /// Frees every matrix.
    pub fn clear(&self) {
        self.used.set(1024);
    }

    fn take(&self, dtype: DType, [rows, cols]: [u64; 2]) -> Mat {
        let mat = Mat::dense(self.pool.address + self.used.get(), dtype, rows, cols);
        self.used.set(self.used.get() + mat.extent().next_multiple_of(1024));
        assert!(self.used.get() <= POOL_BYTES);
        mat
    }

    /// A matrix of normal random numbers. Outputs start as these too, so that an output that nothing writes fails its
    /// check.
    pub fn random(&self, dtype: DType, shape: [u64; 2]) -> Mat {
        let out = self.take(dtype, shape);
        let step = Mat::dense(self.pool.address, DType::U32, 1, 2);
        self.run(&Kernel::Normal(Normal { out, step, draw: Draw::each_step(self.used.get()) }));
        out
    }

    pub fn indices(&self, shape: [u64; 2], values: &[u32]) -> Mat {
        let mat = self.take(DType::U32, shape);
        self.pool.write(self.stream(), mat.address, bytemuck::cast_slice(values)).unwrap();
        mat
    }

    /// Gives `with` a copy of a matrix on the host.
    pub fn fetch<T>(&self, mat: Mat, with: impl FnOnce(HostMatrix) -> T) -> T {
        with(HostMatrix(
            Mat { address: 0, ..mat },
            &self.pool.read(self.stream(), mat.address, mat.extent()).unwrap(),
        ))
    }

    pub fn rows(&self, mat: Mat, rows: &[u64]) -> Vec<f64> {
        rows.iter().flat_map(|&row| self.fetch(mat.slice_rows(row, 1), |host| host.values())).collect()
    }

    pub fn prepare(&self, kernel: &Kernel<Mat>, tuning: Tuning) -> Vec<Launch> {
        self.launcher.borrow_mut().tuning = tuning;
        self.launcher.borrow().prepare(kernel, 0, u32::MAX).unwrap()
    }

    pub fn enqueue(&self, launches: &[Launch]) {
        // SAFETY: all matrices are in the pool, which outlives every wait.
        launches.iter().for_each(|launch| unsafe { launch.enqueue(self.stream()) }.unwrap());
    }

    pub fn run(&self, kernel: &Kernel<Mat>) {
        self.enqueue(&self.prepare(kernel, Tuning::default()));
    }

    /// Captures what `enqueue` puts on the stream as a CUDA graph, and times its replays. One call makes `runs` runs.
    pub fn replaying(&self, name: impl Into<String>, runs: u64, enqueue: impl Fn()) -> Implementation<'_> {
        enqueue();
        let capture = || {
            enqueue();
            Ok(())
        };
        let graph = self.stream().capture(capture).unwrap();
        // SAFETY: all matrices are in the pool, which outlives every wait.
        let replay = move || unsafe { graph.replay(self.stream()) }.unwrap();
        implementation(name, move |wanted| self.microseconds(wanted.div_ceil(runs), &replay) / runs as f64)
    }

    /// The GPU's mean time over `times` calls. An untimed call comes first, and keeps the GPU busy while they are queued.
    pub fn microseconds(&self, times: u64, enqueue: impl Fn()) -> f64 {
        let [start, end] = [(); 2].map(|()| Event::timed().unwrap());
        enqueue();
        start.record(self.stream()).unwrap();
        (0..times).for_each(|_| enqueue());
        end.record(self.stream()).unwrap();
        assert_eq!(self.launcher.borrow().expired(self.stream()).unwrap(), None);
        end.microseconds_since(&start).unwrap() / times as f64
    }

    /// PyTorch as a baseline, if it is installed. See `baselines/pytorch.py` for the requests.
    pub fn pytorch(&self, name: &str, request: &str) -> Option<Implementation<'_>> {
        let (torch, _) = self.torch.as_ref()?;
        torch.ask(request).inspect_err(|why| println!("{name} is skipped: {why}")).ok()?;
        Some(implementation(name, |runs| torch.microseconds(runs)))
    }
}

pub struct Holder<'a> {
    gpu: &'a BenchGpu,
    launches: Vec<Launch>,
    _launcher: Launcher,
}

impl Holder<'_> {
    /// Starts the kernel on an idle GPU, and fails unless it outlasts what `work` puts on the first stream.
    pub fn beside<T>(&self, work: impl FnOnce() -> T) -> T {
        let own = &self.gpu.partition.streams[1];
        let [worked, held] = [(); 2].map(|()| Event::timed().unwrap());
        self.gpu.stream().synchronize().unwrap();
        // SAFETY: all matrices are in the pool, which outlives every wait.
        self.launches.iter().for_each(|launch| unsafe { launch.enqueue(own) }.unwrap());
        held.record(own).unwrap();
        std::thread::sleep(Duration::from_micros(100));
        let result = work();
        worked.record(self.gpu.stream()).unwrap();
        self.gpu.stream().synchronize().unwrap();
        own.synchronize().unwrap();
        assert!(held.microseconds_since(&worked).unwrap() > 0.0, "the other stream ended first");
        result
    }
}

/// 64 rows from all over a matrix, the first and last among them.
pub fn sampled_rows(rows: u64) -> Vec<u64> {
    let count = rows.min(64);
    (0..count).map(|index| index * (rows - 1) / (count - 1).max(1)).collect()
}
