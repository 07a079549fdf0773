//! The public API, as a user's program calls it.

use crate::float64::{apply, assert_close, gelu, gelu_slope};
use warpweave::cudarc::driver::{CudaContext, CudaSlice};
use warpweave::program::Function;
use warpweave::{ErrorKind, Kernels, Matrix, MatrixMut, Output, bf16};

pub type TestResult = Result<(), Box<dyn std::error::Error>>;

pub fn view<T: warpweave::Element>(buffer: &CudaSlice<T>, rows: usize) -> Matrix<'_, T> {
    Matrix::new(buffer, rows, buffer.len() / rows).unwrap()
}

pub fn view_mut<T: warpweave::Element>(buffer: &mut CudaSlice<T>, rows: usize) -> MatrixMut<'_, T> {
    let cols = buffer.len() / rows;
    MatrixMut::new(buffer, rows, cols).unwrap()
}

#[track_caller]
pub fn expect(buffer: &CudaSlice<f32>, values: &[f64]) {
    let actual: Vec<f64> = buffer.stream().clone_dtoh(buffer).unwrap().into_iter().map(f64::from).collect();
    assert_close("output", &actual[..values.len()], values, 1e-6, 1e-6);
}

#[test]
#[ignore = "needs a GPU"]
fn every_call_computes_what_it_says() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let k = Kernels::new(&stream)?;
    let xs = stream.clone_htod(&[1f32, 2., 3., 4.])?;
    let ws = stream.clone_htod(&[1f32, 0., 1., -1.])?;
    let x = view(&xs, 2);
    let w = view(&ws, 2);
    let [mut y, mut gate, mut up] = [(); 3].map(|()| stream.alloc_zeros::<f32>(4).unwrap());

    k.linear(x, w, view_mut(&mut y, 2))?;
    expect(&y, &[1., -1., 3., -1.]);
    k.linear_input_gradient(x, w, Output::accumulate(view_mut(&mut y, 2)))?;
    expect(&y, &[4., -3., 10., -5.]);
    k.linear_weight_gradient(x, w, Output::residual(view_mut(&mut y, 2), x).with_bias(w.slice(1..2, 0..2)?))?;
    expect(&y, &[6., -2., 10., -1.]);
    k.linear_many(
        x,
        [
            (w, Output::gelu(view_mut(&mut y, 2), Some(view_mut(&mut gate, 2)))),
            (x, view_mut(&mut up, 2).into()),
        ],
    )?;
    expect(&y, &[1., -1., 3., -1.].map(gelu));
    expect(&up, &[5., 11., 11., 25.]);
    k.apply(x, Output::gelu_backward(view_mut(&mut y, 2), view(&gate, 2)))?;
    expect(&y, &[gelu_slope(1.), 2. * gelu_slope(-1.)]);

    k.swiglu(x, [w, x], [view_mut(&mut gate, 2), view_mut(&mut up, 2)], view_mut(&mut y, 2))?;
    expect(&y, &[(5., 1.), (11., -1.)].map(|(up, gate)| apply(Function::SwiGlu, up, gate, 0.)[0]));
    k.apply(x, Output::swiglu(view_mut(&mut y, 2), w, None))?;
    expect(&y, &[apply(Function::SwiGlu, 1., 1., 0.)[0], 0.]);
    k.apply(x, Output::swiglu_backward(view_mut(&mut y, 2), view_mut(&mut gate, 2), w, view(&up, 2)))?;
    let [d_gate, d_up] = apply(Function::SwiGluBackward, 1., 1., 5.);
    expect(&y, &[d_gate]);
    expect(&gate, &[d_up]);

    k.sum(x, MatrixMut::new(&mut y, 1, 1)?)?;
    expect(&y, &[10.]);
    k.row_sums(x, MatrixMut::new(&mut y, 2, 1)?)?;
    expect(&y, &[3., 7.]);
    k.column_sums(x, MatrixMut::new(&mut y, 1, 2)?)?;
    expect(&y, &[4., 6.]);
    k.mean_squared_error(x, Some(w), MatrixMut::new(&mut y, 1, 1)?, Some(view_mut(&mut up, 2)))?;
    expect(&y, &[8.25]);
    expect(&up, &[0., 1., 1., 2.5]);

    let index = stream.clone_htod(&[1u32, 9])?;
    let counts = stream.clone_htod(&[0u32, 2])?;
    k.pack(x, view(&index, 2), view_mut(&mut y, 2))?;
    expect(&y, &[3., 4., 0., 0.]);
    k.unpack(x, view(&index, 2), Some(x.slice(0..2, 1..2)?), view_mut(&mut y, 2))?;
    expect(&y, &[6., 8., 0., 0.]);
    let mut rounded = stream.alloc_zeros::<bf16>(4)?;
    k.sgd(view_mut(&mut y, 2), w, x.slice(0..1, 1..2)?, Some(view_mut(&mut rounded, 2)))?;
    k.apply(view(&rounded, 2), view_mut(&mut up, 2))?;
    expect(&up, &[4., 8., -2., 2.]);

    // Two experts of 1 x 2, and every row goes to the second.
    let counts = view(&counts, 1);
    k.grouped_linear(x, w, counts, MatrixMut::new(&mut y, 2, 1)?)?;
    expect(&y, &[-1., -1.]);
    k.grouped_linear_input_gradient(x.slice(0..2, 0..1)?, w, counts, view_mut(&mut y, 2))?;
    expect(&y, &[1., -1., 3., -3.]);
    k.grouped_linear_weight_gradient(x.slice(0..2, 0..1)?, x, counts, view_mut(&mut y, 2))?;
    expect(&y, &[0., 0., 10., 14.]);
    Ok(k.synchronize()?)
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_shapes_are_errors_and_write_nothing() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.default_stream();
    let mut k = Kernels::new(&stream)?;
    let x = stream.clone_htod(&[1f32; 6])?;
    let mut y = stream.alloc_zeros::<f32>(4)?;
    let errors = [
        (k.linear(view(&x, 2), view(&x, 3), view_mut(&mut y, 2)), "both 3 and 2 terms"),
        (k.linear(view(&x, 3), view(&x, 3), view_mut(&mut y, 2)), "is 2 x 2, but must be 3 x 3"),
        (k.row_sums(view(&x, 3), view_mut(&mut y, 1)), "must be 1 x 3"),
        (Matrix::new(&x, 2, 4).map(drop), "its buffer has 6"),
        (k.limit_multiprocessors(0), "between 1 and"),
    ];
    for (result, cause) in errors {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(cause), "{error}");
    }
    expect(&y, &[0.; 4]);
    Ok(())
}
