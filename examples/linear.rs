//! A linear layer with its GELU in one kernel: `cargo run --release --example linear`.

use warpweave::cudarc::driver::CudaContext;
use warpweave::{Kernels, Matrix, MatrixMut, Output, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    Kernels::available()?;
    let stream = CudaContext::new(0)?.default_stream();
    let kernels = Kernels::new(&stream)?;

    let tokens = 256;
    let inputs = 512;
    let outputs = 1024;
    let x = stream.clone_htod(&vec![bf16::ONE; tokens * inputs])?;
    let w = stream.clone_htod(&vec![bf16::from_f32(1.0 / 512.0); outputs * inputs])?;
    let mut y = stream.alloc_zeros::<bf16>(tokens * outputs)?;

    let output = Output::gelu(MatrixMut::new(&mut y, tokens, outputs)?, None);
    kernels.linear(Matrix::new(&x, tokens, inputs)?, Matrix::new(&w, outputs, inputs)?, output)?;
    println!("gelu(1) = {}", stream.clone_dtoh(&y)?[0]);
    Ok(())
}
