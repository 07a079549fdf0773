//! The operations of one device.

use crate::{GemmLayout, Matrix, ScaledMatrix, guarded};
use pyo3::prelude::*;
use warpweave::Result;
use warpweave::foreign::{
    Epilogue, ForeignAttention, ForeignDevice, ForeignDocuments, ForeignExperts, ForeignHead, ForeignLinear,
    ForeignStream, Gemm, Kernel, Mat, Temporaries,
};

/// The CPU, or one stream of a GPU.
#[pyclass(frozen)]
pub struct NativeDevice {
    pub device: ForeignDevice,
    /// Takes a number of bytes, and returns a tensor that has them.
    allocate: Py<PyAny>,
}

impl NativeDevice {
    /// Builds an operation twice: first to measure its temporary memory, and then at the address of a PyTorch tensor of
    /// that size. Returns the operation and that tensor, which the caller must keep until it has launched.
    pub fn describe<T>(
        &self,
        py: Python,
        operation: impl Fn(&mut Temporaries) -> Result<T>,
    ) -> PyResult<(T, Option<Py<PyAny>>)> {
        let mut measured = Temporaries::at(0);
        let described = guarded(|| operation(&mut measured))?;
        if measured.end() == 0 {
            return Ok((described, None));
        }
        let memory = self.allocate.call1(py, (measured.end(),))?;
        let address = memory.call_method0(py, pyo3::intern!(py, "data_ptr"))?.extract(py)?;
        Ok((guarded(|| operation(&mut Temporaries::at(address)))?, Some(memory)))
    }

    fn run(
        &self,
        py: Python,
        operation: impl Fn(&mut Temporaries) -> Result<Vec<Kernel<Mat>>>,
    ) -> PyResult<()> {
        let ((kernels, partials), _memory) = self.describe(py, |temporaries| {
            Ok((operation(temporaries)?, self.device.partial_sums(temporaries)))
        })?;
        // SAFETY: every matrix comes with the tensor that owns it. On a GPU, PyTorch gives freed memory only to later
        // work on the same stream.
        py.detach(|| guarded(|| unsafe { self.device.run(&kernels, partials) }))
    }
}

/// Q, K, V, the documents' bounds, the number of equal documents if there are no bounds, the heads' width, the scale, the
/// output and the log-sums.
#[derive(FromPyObject)]
struct AttentionOperands<'py>(
    Matrix<'py>,
    Matrix<'py>,
    Matrix<'py>,
    Option<Matrix<'py>>,
    u64,
    u64,
    f32,
    Matrix<'py>,
    Matrix<'py>,
);

impl AttentionOperands<'_> {
    fn bind(&self) -> ForeignAttention {
        let Self(q, k, v, bounds, batch, head_width, scale, out, log_sums) = self;
        ForeignAttention {
            qkv: [q, k, v].map(Matrix::mat),
            documents: optional(bounds).map_or(ForeignDocuments::Even(*batch), ForeignDocuments::Bounds),
            head_width: *head_width,
            scale: *scale,
            out: out.mat(),
            log_sums: log_sums.mat(),
        }
    }
}

fn optional(matrix: &Option<Matrix>) -> Option<Mat> {
    matrix.as_ref().map(Matrix::mat)
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "a method takes its kernel's operands")]
impl NativeDevice {
    #[staticmethod]
    fn cpu(allocate: Py<PyAny>) -> Self {
        Self { device: ForeignDevice::Cpu, allocate }
    }

    #[staticmethod]
    fn gpu(py: Python, allocate: Py<PyAny>, ordinal: usize, stream: usize) -> PyResult<Self> {
        // SAFETY: the package uses this only while the stream is PyTorch's current one for that GPU.
        let stream = py.detach(|| guarded(|| unsafe { ForeignStream::new(ordinal, stream) }))?;
        Ok(Self { device: ForeignDevice::Gpu(stream), allocate })
    }

    #[pyo3(signature = (layout, a, b, out, bias, *, gelu = false, before_gelu = None))]
    fn linear(
        &self,
        py: Python,
        layout: GemmLayout,
        a: Matrix,
        b: Matrix,
        out: Matrix,
        bias: Option<Matrix>,
        gelu: bool,
        before_gelu: Option<Matrix>,
    ) -> PyResult<()> {
        let linear = ForeignLinear {
            layout: layout.into(),
            a: a.mat(),
            b: b.mat(),
            bias: optional(&bias),
            gelu,
            before_gelu: optional(&before_gelu),
            out: out.mat(),
        };
        self.run(py, |_| Ok(linear.kernels()))
    }

    fn linear_fp8(&self, py: Python, a: ScaledMatrix, b: ScaledMatrix, out: Matrix) -> PyResult<()> {
        let gemm = Gemm::in_fp8(a.quantized(), vec![(b.quantized(), Epilogue::store(out.mat()))]);
        self.run(py, |_| Ok(vec![gemm.clone().into()]))
    }

    fn experts(
        &self,
        py: Python,
        layout: GemmLayout,
        a: Matrix,
        b: Matrix,
        out: Matrix,
        counts: Matrix,
    ) -> PyResult<()> {
        let experts = ForeignExperts {
            layout: layout.into(),
            a: a.mat(),
            b: b.mat(),
            counts: counts.mat(),
            out: out.mat(),
        };
        self.run(py, |temporaries| Ok(experts.kernels(temporaries)))
    }

    fn attention(&self, py: Python, operands: AttentionOperands) -> PyResult<()> {
        self.run(py, |temporaries| Ok(operands.bind().forward(temporaries)))
    }

    fn attention_backward(
        &self,
        py: Python,
        operands: AttentionOperands,
        d_out: Matrix,
        d_qkv: [Matrix; 3],
    ) -> PyResult<()> {
        let d_qkv = d_qkv.each_ref().map(Matrix::mat);
        self.run(py, |temporaries| Ok(operands.bind().backward(d_out.mat(), d_qkv, temporaries)))
    }

    fn linear_cross_entropy(
        &self,
        py: Python,
        x: Matrix,
        w: Matrix,
        labels: Matrix,
        ignore_index: i64,
        mean: bool,
        loss: Matrix,
        dx: Option<Matrix>,
        dw: Option<Matrix>,
    ) -> PyResult<()> {
        let head = ForeignHead {
            x: x.mat(),
            w: w.mat(),
            labels: labels.mat(),
            ignore_index,
            mean,
            loss: loss.mat(),
            dx: optional(&dx),
            dw: optional(&dw),
        };
        self.run(py, |temporaries| head.kernels(temporaries))
    }
}
