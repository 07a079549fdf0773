//! The fused operations of one process group.

use crate::device::NativeDevice;
use crate::{GemmLayout, Matrix, ScaledMatrix, guarded};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use warpweave::foreign::{ForeignDevice, ForeignGroup, FusedCall, Gemm, Omit, Temporaries};
use warpweave::{Bootstrap, Error, ErrorKind, Result};

/// Reaches the other ranks through a Python function, which all-gathers bytes.
struct PythonBootstrap {
    rank: usize,
    size: usize,
    all_gather: Py<PyAny>,
}

impl Bootstrap for PythonBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let all = Python::attach(|py| self.all_gather.call1(py, (bytes,))?.extract(py));
        all.map_err(|cause: PyErr| Error::new(ErrorKind::Cancelled, cause.to_string()))
    }
}

/// The timeout in seconds, whether to wait for other ranks, and whether to move data.
#[derive(FromPyObject)]
struct FusedOptions(f64, bool, bool);

/// This process's rank in a group. Autograd's thread and the user's both call it.
#[pyclass(frozen)]
pub struct NativeGroup(Mutex<ForeignGroup>);

impl NativeGroup {
    fn lock(&self, py: Python) -> MutexGuard<'_, ForeignGroup> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn run(
        &self,
        py: Python,
        device: &NativeDevice,
        FusedOptions(seconds, waits, copies): FusedOptions,
        operation: impl Fn(&ForeignGroup, &mut Temporaries) -> FusedCall,
    ) -> PyResult<()> {
        let ForeignDevice::Gpu(stream) = &device.device else {
            return Err(PyValueError::new_err("peer memory needs a GPU"));
        };
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let omit = match (waits, copies) {
            (true, true) => Omit::Nothing,
            (false, true) => Omit::Waits,
            (_, false) => Omit::WaitsAndCopies,
        };
        let group = &mut *self.lock(py);
        let (call, _memory) = device.describe(py, |temporaries| Ok(operation(group, temporaries)))?;
        // SAFETY: every matrix comes with the tensor that owns it, and PyTorch gives freed memory only to later work on
        // the same stream.
        py.detach(|| guarded(|| unsafe { group.run(stream, call, timeout, omit) }))
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "a method takes its kernel's operands")]
impl NativeGroup {
    #[new]
    fn new(py: Python, ordinal: usize, rank: usize, size: usize, all_gather: Py<PyAny>) -> PyResult<Self> {
        let bootstrap = PythonBootstrap { rank, size, all_gather };
        py.detach(|| guarded(|| ForeignGroup::attach(ordinal, bootstrap)))
            .map(|group| Self(Mutex::new(group)))
    }

    fn check(&self, py: Python) -> PyResult<()> {
        guarded(|| self.lock(py).check())
    }

    fn has_room(&self, py: Python, rows: u64, cols: u64) -> bool {
        self.lock(py).has_room([rows, cols])
    }

    fn reserve(&self, py: Python, rows: u64, cols: u64) -> PyResult<()> {
        let group = &mut *self.lock(py);
        py.detach(|| guarded(|| group.reserve([rows, cols])))
    }

    fn all_gather_linear(
        &self,
        py: Python,
        device: &NativeDevice,
        options: FusedOptions,
        layout: GemmLayout,
        x: Matrix,
        gathered: Matrix,
        weights: Vec<(Matrix, Matrix)>,
    ) -> PyResult<()> {
        let pairs: Vec<_> = weights.iter().map(|(w, out)| (w.mat(), out.mat())).collect();
        self.run(py, device, options, |group, _| {
            group.all_gather_linear(layout.into(), x.mat(), gathered.mat(), &pairs)
        })
    }

    fn linear_reduce_scatter(
        &self,
        py: Python,
        device: &NativeDevice,
        options: FusedOptions,
        layout: GemmLayout,
        x: Matrix,
        w: Matrix,
        out: Matrix,
    ) -> PyResult<()> {
        self.run(py, device, options, |group, temporaries| {
            let gemm = |epilogue| Gemm::new(layout.into(), x.mat(), w.mat(), epilogue);
            group.linear_reduce_scatter(gemm, out.mat(), temporaries)
        })
    }

    fn all_gather_linear_fp8(
        &self,
        py: Python,
        device: &NativeDevice,
        options: FusedOptions,
        x: Matrix,
        gathered: Matrix,
        cols: u64,
        weights: Vec<(ScaledMatrix, Matrix)>,
    ) -> PyResult<()> {
        let pairs: Vec<_> = weights.iter().map(|(w, out)| (w.quantized(), out.mat())).collect();
        self.run(py, device, options, |group, _| {
            group.all_gather_linear_fp8([x.mat(), gathered.mat()], cols, &pairs)
        })
    }

    fn linear_reduce_scatter_fp8(
        &self,
        py: Python,
        device: &NativeDevice,
        options: FusedOptions,
        x: ScaledMatrix,
        w: ScaledMatrix,
        out: Matrix,
    ) -> PyResult<()> {
        self.run(py, device, options, |group, temporaries| {
            let gemm = |epilogue| Gemm::in_fp8(x.quantized(), vec![(w.quantized(), epilogue)]);
            group.linear_reduce_scatter(gemm, out.mat(), temporaries)
        })
    }
}
