//! llm.c's, Megatron's and NumPy's files of token ids.

use crate::fixtures::{ArrayOrder, WorkDir, npy, npy_in_order};
use crate::support::*;
use bytemuck::cast_slice;
use std::os::unix::fs::FileExt;
use warpweave::files::{DocumentBounds, Folder, MegatronWriter, TokenFile};

fn llm_c(magic: u32, version: u32, count: u32, ids: &[u8]) -> Vec<u8> {
    let mut header = [0; 256];
    header[..3].copy_from_slice(&[magic, version, count]);
    [cast_slice(&header), ids].concat()
}

fn megatron_index(code: u8, lengths: &[i32], offsets: &[i64], bounds: &[i64]) -> Vec<u8> {
    let counts = [lengths.len() as u64, bounds.len() as u64];
    let header = [b"MMIDIDX\0\0", &1u64.to_le_bytes()[..], &[code], cast_slice(&counts)].concat();
    [&header, cast_slice(lengths), cast_slice(offsets), cast_slice(bounds)].concat()
}

fn read_ids(file: &TokenFile, range: std::ops::Range<u64>) -> Vec<u32> {
    let mut ids = Vec::new();
    file.read(range, 1 << 20, |id| ids.push(id)).unwrap();
    ids
}

#[test]
fn every_format_of_tokens_gives_the_same_documents() {
    let dir = work_dir();
    let wide = [1, 2, EOS, 3, 4, EOS];
    let narrow = wide.map(|id| id as u16);
    dir.put("gpt2.bin", llm_c(20240520, 1, 6, cast_slice(&narrow)));
    dir.put("llama.bin", llm_c(20240801, 7, 6, cast_slice(&wide)));
    dir.put("rows.npy", npy("<i8", &[2, 3], cast_slice(&wide.map(i64::from))));
    dir.put("swapped.npy", npy(">u2", &[2, 3], cast_slice(&narrow.map(u16::swap_bytes))));
    dir.put(
        "columns.npy",
        npy_in_order("<i4", ArrayOrder::Fortran, &[2, 3], cast_slice(&[1, 3, 2, 4, EOS, EOS])),
    );
    // The first document has two sequences, and the second has none.
    dir.put("pair/a.v1.bin", cast_slice(&narrow));
    dir.put("pair/a.v1.idx", megatron_index(8, &[1, 2, 3], &[0, 2, 6], &[0, 2, 2, 3]));
    let singles = [
        "gpt2.bin",
        "llama.bin",
        "rows.npy",
        "swapped.npy",
        "columns.npy",
        "pair",
        "pair/a.v1",
        "pair/a.v1.idx",
    ];
    for files in singles.iter().map(std::slice::from_ref).chain([&["pair/a.v1.bin", "pair/a.v1.idx"][..]]) {
        assert_eq!(documents(&dir, files), [&wide[..3], &wide[3..]], "{files:?}");
        for length in 1..6 {
            assert_eq!(packed(&dir, files, length), packed(&dir, &["rows.npy"], length), "{files:?}");
        }
    }
    dir.put("opened.bin", llm_c(20240801, 7, 5, cast_slice(&[BOS, 1, BOS, 2, 3])));
    assert_eq!(documents(&dir, &["opened.bin"]), [&[BOS, 1][..], &[BOS, 2, 3]]);
}

#[test]
fn ids_beyond_16_bits_are_written_and_read_back() {
    let dir = WorkDir::new();
    let folder = Folder::open(&dir.path("")).unwrap();
    for (vocabulary, ids, code, bytes) in
        [(70_001, [65_535, 65_536, 70_000], 4, 4), (65_536, [65_535, 0, 1], 8, 2)]
    {
        let mut writer = MegatronWriter::create(&folder, "out", vocabulary).unwrap();
        writer.push(ids[0]).unwrap();
        writer.end_document().unwrap();
        ids[1..].iter().for_each(|&id| writer.push(id).unwrap());
        assert_eq!(writer.commit().unwrap(), 2);
        assert_eq!(dir.read("out.idx"), megatron_index(code, &[1, 2], &[0, bytes], &[0, 1, 2]));
        assert_eq!(read_ids(&TokenFile::open(&dir.path("out.bin")).unwrap(), 0..3), ids);
    }
}

#[test]
fn byte_offsets_beyond_32_bits_are_read() {
    let dir = WorkDir::new();
    let length: u64 = 1 << 29;
    dir.put("sparse.idx", megatron_index(4, &[length as i32; 3], &[0, 1 << 31, 1 << 32], &[0, 1, 2, 3]));
    let ids = std::fs::File::create(dir.path("sparse.bin")).unwrap();
    for (index, id) in [(length, 7), (2 * length, 8), (3 * length - 1, 70_000)] {
        ids.write_all_at(&i32::to_le_bytes(id), 4 * index).unwrap();
    }
    let file = TokenFile::open(&dir.path("sparse.bin")).unwrap();
    let DocumentBounds::Indexed(index) = &file.bounds else { panic!("it has an index") };
    assert_eq!(Vec::from_iter(index.document_starts(0..file.tokens)), [0, length, 2 * length]);
    let pairs = [length + 1, 2 * length + 1, file.tokens].map(|end| read_ids(&file, end - 2..end));
    assert_eq!(pairs, [[0, 7], [0, 8], [0, 70_000]]);
}

#[test]
fn bad_token_files_are_refused_with_their_file_and_place() {
    let dir = work_dir();
    let three = cast_slice(&[1u16, 2, 3]);
    for (name, content, cause) in [
        ("large.npy", npy("|u1", &[2, 2], &[1, 2, 135, 3]), "index [1, 0]: the token 135 is outside"),
        ("labels.npy", npy("<i8", &[2], cast_slice(&[1i64, -100])), "index 1: the token -100"),
        ("wrapping.npy", npy("<u8", &[1], cast_slice(&[1u64 << 32])), "the token 4294967296"),
        ("floats.npy", npy("<f4", &[1], &[0; 4]), "must be integers"),
        ("cube.npy", npy("|u1", &[1, 1, 1], &[0]), "one or two dimensions"),
        ("short.npy", npy("<u2", &[4], three), "truncated"),
        ("huge.npy", npy("<u2", &[1 << 62, 8], three), "truncated"),
        ("short.bin", llm_c(20240520, 1, 4, three), "truncated"),
        ("long.bin", llm_c(20240520, 1, 2, three), "too long"),
        ("version.bin", llm_c(20240520, 2, 3, three), "version 2"),
        ("bare.bin", three.into(), "numpy.save"),
        ("empty.bin", Vec::new(), "no .npy or llm.c header"),
    ] {
        dir.put(name, content);
        is_bad_data(&dir, name, &[name, cause]);
    }
    dir.put("pair.bin", three);
    let good = megatron_index(8, &[1, 2], &[0, 2], &[0, 2]);
    for (index, cause) in [
        (megatron_index(8, &[1, 3], &[0, 2], &[0, 2]), "pair.bin: it is truncated"),
        (megatron_index(8, &[1, 2], &[0, 4], &[0, 2]), "sequence 1 starts at byte 4"),
        (megatron_index(8, &[-1, 4], &[0, -2], &[0, 2]), "the length -1"),
        (megatron_index(8, &[1, 2], &[0, 2], &[0, 3, 2]), "document bounds"),
        (megatron_index(8, &[1, 2], &[0, 2], &[]), "document bounds"),
        (megatron_index(7, &[1, 2], &[0, 2], &[0, 2]), "must be integers"),
        (good[..good.len() - 1].into(), "pair.idx: it is truncated"),
        (good[..20].into(), "inside its header"),
        (good[1..].into(), "not a Megatron index"),
    ] {
        dir.put("pair.idx", index);
        is_bad_data(&dir, "pair.bin", &[cause]);
    }
}
