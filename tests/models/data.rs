//! Every form of a data file gives the same rows, and a bad one is refused with its name and the cause.

use crate::fixtures::{ArrayOrder, WorkDir, npy, npy_in_order, npy_with, safetensors};
use crate::ranks::is_refused;
use safetensors::tensor::Dtype;
use warpweave::files::{Region, open_array};
use warpweave::program::DType;
use warpweave::values::{decode, encode};
use warpweave::{bf16, f16};

/// The test value at an index. It is exact in every type.
fn value(index: usize) -> f32 {
    (index % 251) as f32 - 125.0
}

fn little_endian(kind: &str, value: f32) -> Vec<u8> {
    match kind {
        "f2" => f16::from_f32(value).to_le_bytes().into(),
        "V2" => bf16::from_f32(value).to_le_bytes().into(),
        "f4" => value.to_le_bytes().into(),
        _ => f64::from(value).to_le_bytes().into(),
    }
}

#[test]
fn every_type_byte_order_and_layout_of_a_npy_file_gives_the_same_rows() {
    let dir = WorkDir::new();
    let shape @ [a, b, cols] = [3, 4, 37];
    for (kind, order, fortran) in ["f2", "V2", "f4", "f8"].into_iter().flat_map(|kind| {
        [("<", false), ("<", true), (">", false), (">", true)].map(|(order, f)| (kind, order, f))
    }) {
        let in_c_order =
            |at: usize| if fortran { (at % a * b + at / a % b) * cols + at / (a * b) } else { at };
        let stored = (0..a * b * cols).flat_map(|at| {
            let bytes = little_endian(kind, value(in_c_order(at)));
            if order == "<" { bytes } else { bytes.into_iter().rev().collect() }
        });
        let array_order = if fortran { ArrayOrder::Fortran } else { ArrayOrder::C };
        let file = npy_in_order(&format!("{order}{kind}"), array_order, &shape, &stored.collect::<Vec<_>>());
        let array = open_array(&dir.put("x.npy", file)).unwrap();
        assert_eq!((array.rows(), array.cols()), (12, 37));
        // It starts at row 10, so that the read wraps round the 12 rows twice.
        let expected: Vec<f32> =
            (10..25).flat_map(|row| (2..37).map(move |col| value(row % 12 * cols + col))).collect();
        for dtype in [DType::F32, DType::Bf16] {
            let mut out = encode(dtype, &vec![f32::NAN; expected.len()]);
            array.copy(10, 2..37, dtype, &mut out);
            assert_eq!(decode(dtype, &out), expected, "{order}{kind}, Fortran {fortran}, {dtype:?}");
        }
    }
}

#[test]
fn a_batch_that_threads_share_keeps_its_order() {
    let dir = WorkDir::new();
    let values = (0..1001 * 300).map(value).collect::<Vec<_>>();
    let array = open_array(&dir.put("x.npy", npy("<f4", &[1001, 300], bytemuck::cast_slice(&values))));
    let expected: Vec<f32> = values.iter().cycle().skip(7 * 300).take(2500 * 300).copied().collect();
    assert!(array.unwrap().read(Region { first_row: 7, ..Region::whole(2500, 300) }) == expected);
}

#[test]
fn other_writers_headers_are_read() {
    let dir = WorkDir::new();
    let data = encode(DType::F32, &[1.0, 2.0]);
    let header = "{\"shape\":(1L,2L),\"fortran_order\":False,\"descr\":\"=f4\"}";
    let version_2 =
        [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), &data].concat();
    for file in [npy_with(header, &data), version_2, npy("<f4", &[2], &data)] {
        assert_eq!(open_array(&dir.put("a:b", file)).unwrap().read(Region::whole(1, 2)), [1.0, 2.0]);
    }
}

#[test]
fn a_safetensors_file_gives_its_only_tensor_or_the_one_named() {
    let dir = WorkDir::new();
    let expected = (0..12).map(value).collect::<Vec<_>>();
    for (kind, dtype) in [("f2", Dtype::F16), ("V2", Dtype::BF16), ("f4", Dtype::F32), ("f8", Dtype::F64)] {
        let bytes: Vec<u8> = expected.iter().flat_map(|&value| little_endian(kind, value)).collect();
        let rows = ("out:0", dtype, vec![2, 2, 3], &bytes[..]);
        dir.put("one.safetensors", safetensors([rows.clone()]));
        dir.put("two.safetensors", safetensors([("mask", Dtype::U8, vec![1], &[7][..]), rows]));
        for name in ["one.safetensors", "two.safetensors:out:0"] {
            assert_eq!(open_array(&dir.path(name)).unwrap().read(Region::whole(4, 3)), expected, "{name}");
        }
    }
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_cause() {
    let dir = WorkDir::new();
    let data = [0; 96];
    let good = npy("<f4", &[6, 4], &data);
    let tensor = |name| (name, Dtype::F32, vec![6, 4], &data[..]);
    let one = safetensors([tensor("x")]);
    let edited =
        |from: &str, to: &str| String::from_utf8(one.clone()).unwrap().replace(from, to).into_bytes();
    dir.put("y.npy", &good);
    let cases = [
        (good[..good.len() - 1].to_vec(), "bad: it is truncated, or its header is wrong"),
        (good[..30].to_vec(), "bad: it is truncated: it ends inside its header"),
        ([&good[..], &[0; 16]].concat(), "bad: its header is wrong"),
        (npy("<f4", &[1 << 40, 4], &data), "bad: it is truncated, or its header is wrong"),
        (npy("<f4", &[(1 << 62) + 6, 4], &data), "bad: its header gives the impossible shape"),
        (npy("<f4", &[0, 1 << 62, 1 << 62, 4], &[]), "bad: its header gives the impossible shape"),
        (npy("<f4", &[4, 6], &data), "bad has the wrong width: its shape is [4, 6]"),
        (npy("<f4", &[0, 4], &[]), "bad has no rows"),
        (npy("<f8", &[3, 4], &data), "bad has 3 rows and y.npy has 6"),
        (npy("<i4", &[6, 4], &data), "bad: its type is \"<i4\""),
        (npy("|O", &[6, 4], &data), "bad: its type is \"|O\""),
        (
            npy_with("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (24,)}", &data),
            "bad: its type is",
        ),
        (
            npy_with("{'descr': '<f4', 'fortran_order': False, 'shape': (-6, 4)}", &data),
            "bad: its header is not",
        ),
        (npy_with(&format!("{{'descr': {}", "(".repeat(60_000)), &data), "bad: its header is not"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "bad: its header claims 4294967295 bytes"),
        (b"\x93NUMPY\x04\x00\x00\x00".to_vec(), "bad: it has .npy version 4"),
        (one[..one.len() - 1].to_vec(), "bad: it is truncated, or its header is wrong"),
        (one[..20].to_vec(), "bad: it is truncated: it ends inside its header"),
        (edited("[6,4]", "[7,4]"), "bad: its header is wrong"),
        (edited("[0,96]", "[8,96]"), "bad: its header is wrong"),
        (edited("F32", "I32"), "bad: the type of x is I32"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "bad: its header claims"),
        (safetensors([tensor("x"), tensor("y")]), "bad holds 2 tensors (x, y): name one as bad:TENSOR"),
        (Vec::new(), "bad: it is empty"),
        (b"PK\x03\x04 and so on".to_vec(), "bad: it is a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "bad: it is a Git LFS pointer"),
        (b"1.0,2.0,3.0,4.0\n".to_vec(), "bad: it is neither"),
    ];
    let train =
        |data: &str| dir.command(&format!("train --model mlp --d-model 4 --data {data} --targets y.npy"));
    for (bytes, cause) in cases {
        dir.put("bad", bytes);
        is_refused(&mut train("bad"), cause);
    }
    dir.put("one", &one);
    for (name, cause) in [
        ("absent", "absent cannot be read"),
        (".", ". is not a regular file"),
        ("one:z", "one has no tensor z"),
        ("y.npy:z", "y.npy is a .npy file"),
    ] {
        is_refused(&mut train(name), cause);
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let dir = WorkDir::new();
    let data = [0; 8];
    for file in [npy("<f4", &[1, 2], &data), safetensors([("x", Dtype::F32, vec![1, 2], &data[..])])] {
        for length in 1..file.len() {
            let message = open_array(&dir.put("cut", &file[..length])).unwrap_err().to_string();
            assert!(message.contains("cut: it is truncated"), "{length} bytes: {message}");
        }
    }
}
