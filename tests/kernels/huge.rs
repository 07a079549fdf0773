//! A matrix of more than 2^32 elements. The index arithmetic has a test of its own that needs no GPU.

use crate::attention_float64::Head;
use crate::float64::{HostMatrix, assert_close, gelu, gemm, relative_error};
use crate::rig::Device;
use warpweave::cuda::memory::DeviceMemory;
use warpweave::program::kernels::{
    Attention, AttentionBackward, AttentionTiles, Normal, Pack, Packing, Pointwise, Sum,
};
use warpweave::program::{DType, Draw, Epilogue, Function, Gemm, Kernel, Layout, Mat, Over};
use warpweave::values::round;

const ROWS: u64 = 131_073;
const COLS: u64 = 32_768;

#[test]
#[ignore = "needs a GPU with 18 GiB"]
fn no_count_passes_through_32_bits() {
    let mut device = Device::open();
    let gpu = device.partition.gpu.clone();
    let stream = warpweave::cuda::stream::Stream::new(0).unwrap();
    let memory = DeviceMemory::filled(&gpu, &stream, 4 * ROWS * COLS + (16 << 20), u32::MAX).unwrap();
    let mut free = memory.address;
    let mut matrix = |dtype, rows, cols| {
        let mat = Mat::dense(free, dtype, rows, cols);
        free += mat.extent().next_multiple_of(256);
        mat
    };
    let [x, y] = [(); 2].map(|()| matrix(DType::Bf16, ROWS, COLS));
    let words = matrix(DType::U32, 1, 3);
    let small = matrix(DType::F32, ROWS, 8);
    memory.write(&stream, words.address, bytemuck::cast_slice(&[0, 0, ROWS as u32 - 1])).unwrap();
    let fetch =
        |mat: Mat| (Mat { address: 0, ..mat }, memory.read(&stream, mat.address, mat.extent()).unwrap());
    let last_row = |mat: Mat| {
        let (mat, bytes) = fetch(mat.slice_rows(mat.rows - 1, 1));
        HostMatrix(mat, &bytes).values()
    };

    device.run(&Kernel::Normal(Normal { out: x, step: words.slice_cols(0, 2), draw: Draw::each_step(1) }), 1);
    let normal =
        |col| f64::from(round(DType::Bf16, gpu_kernels::random::normal(1, 0, (ROWS - 1) * COLS + col)));
    let last: Vec<f64> = (0..COLS).map(normal).collect();
    assert_close("normal", &last_row(x), &last, 0.0, 0.0);

    device
        .run(&Kernel::Pointwise(Pointwise { input: x, epilogue: Epilogue::new(Function::Gelu, y, &[]) }), 1);
    assert_close("gelu", &last_row(y), &last.iter().map(|&x| gelu(x)).collect::<Vec<_>>(), 0.004, 1e-6);

    let sums = Mat::dense(small.address, DType::F32, ROWS, 1);
    device.run(&Kernel::Sum(Sum { input: x, over: Over::EachRow, out: sums, accumulate: false }), 1);
    assert_close("row sums", &last_row(sums), &[last.iter().sum()], 0.0, 1e-3);
    let (rows, bytes) = fetch(sums);
    let total: f64 = HostMatrix(rows, &bytes).values().iter().sum();
    device.run(
        &Kernel::Sum(Sum { input: x, over: Over::All, out: sums.slice_rows(0, 1), accumulate: false }),
        1,
    );
    assert_close("sum", &last_row(sums.slice_rows(0, 1)), &[total], 0.0, 0.5);

    device.run(
        &Kernel::Pack(Pack {
            input: x,
            index: words.slice_cols(2, 1),
            limit: None,
            out: y.slice_rows(ROWS - 1, 1),
        }),
        1,
    );
    assert_close("pack", &last_row(y), &last, 0.0, 0.0);

    let (a, a_bytes) = fetch(x.slice_rows(ROWS - 1, 1));
    let (b, b_bytes) = fetch(y.slice_rows(0, 8));
    let expected = gemm(Layout::Forward, HostMatrix(a, &a_bytes), HostMatrix(b, &b_bytes), &[0]);
    for force_mma in [false, true] {
        device.launcher.tuning.force_mma = force_mma;
        memory.write(&stream, small.at(ROWS - 1, 0), &[0xff; 32]).unwrap();
        device.run(
            &Kernel::Gemm(Gemm::new(Layout::Forward, x, y.slice_rows(0, 8), Epilogue::store(small))),
            u32::MAX,
        );
        assert_close("GEMM", &last_row(small), &expected, 0.0, 0.05);
    }
}

#[test]
#[ignore = "needs a GPU with 6 GiB"]
fn attention_reaches_a_document_past_4_gib() {
    const LENGTH: u64 = 200;
    const STRIDE: u64 = 16_384;
    let tokens = ROWS + LENGTH;
    let mut device = Device::open();
    let gpu = device.partition.gpu.clone();
    let stream = warpweave::cuda::stream::Stream::new(0).unwrap();
    let memory = DeviceMemory::filled(&gpu, &stream, 2 * tokens * STRIDE + (1 << 29), 0).unwrap();
    let wide = Mat::dense(memory.address, DType::Bf16, tokens, STRIDE);
    let mut free = wide.address + wide.extent();
    let mut matrix = |dtype, [rows, cols]: [u64; 2]| {
        let mat = Mat::dense(free, dtype, rows, cols);
        free += mat.extent().next_multiple_of(256);
        mat
    };
    let step = matrix(DType::U32, [1, 2]);
    let documents = matrix(DType::U32, [2, 1]);
    let tiles = matrix(DType::U32, AttentionTiles::shape(tokens));
    let log_sums = matrix(DType::F32, [1, tokens]);
    let scratch = matrix(DType::F32, [1, AttentionBackward::scratch_length(&wide.slice_cols(0, 128), 128)]);
    let document = wide.slice_rows(ROWS, LENGTH);
    device.run(&Normal { out: document, step, draw: Draw::each_step(1) }.into(), 1);
    memory.write(&stream, documents.address, bytemuck::cast_slice(&[ROWS as u32, tokens as u32])).unwrap();
    device.run(&AttentionTiles { documents, tiles, packing: Packing::Bounds }.into(), 1);
    let read = |mat: Mat| {
        let mat = mat.slice_rows(ROWS, LENGTH);
        let bytes = memory.read(&stream, mat.address, mat.extent()).unwrap();
        HostMatrix(Mat { address: 0, ..mat }, &bytes).values()
    };

    for force_mma in [false, true] {
        device.launcher.tuning.force_mma = force_mma;
        let head = |nth: u64| wide.slice_cols(128 * nth, 128);
        let [q, k, v, d_out] = [0, 1, 2, 3].map(head);
        let results @ [out, dq, dk, dv] = [4, 5, 6, 7].map(|nth| head(nth + 4 * u64::from(force_mma)));
        let forward =
            Attention { q, k, v, tiles, out, log_sums, width: 128, scale: 0.1, sequence_length: LENGTH };
        device.run(&forward.into(), u32::MAX);
        device.run(&forward.backward(d_out, [dq, dk, dv], scratch).into(), u32::MAX);
        let [q, k, v, d_out] = [q, k, v, d_out].map(read);
        let head = Head { q: &q, k: &k, v: &v, d_out: &d_out, width: 128, scale: 0.1 };
        for (result, expected) in results.into_iter().zip(head.attend(0..LENGTH as usize)) {
            let error = relative_error(&read(result), &expected);
            assert!(error < 6e-3, "the error is {error:e}, with force_mma {force_mma}");
        }
    }
}
