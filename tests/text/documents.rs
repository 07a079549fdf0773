//! Text files, and how their documents are packed.

use crate::fixtures::npy;
use crate::support::*;
use serde_json::json;
use warpweave::model::IGNORED_LABEL as NONE;

#[test]
fn a_token_is_not_trained_to_predict_the_next_document() {
    let dir = work_dir();
    dir.put("a.npy", npy("|u1", &[3], &[5, 6, 7]));
    dir.put("b.npy", npy("|u1", &[2], &[8, 9]));
    let batch = packed(&dir, &["a.npy", "b.npy"], 8);
    assert_eq!(batch.tokens[..5], [5, 6, 7, 8, 9]);
    assert_eq!(batch.labels, [6, 7, NONE, 9, NONE, NONE, NONE, NONE]);
    assert_eq!(batch.positions, [0, 1, 2, 0, 1, 0, 1, 2]);

    // A cut restarts the positions and loses no target.
    let batch = packed(&dir, &["a.npy", "b.npy"], 2);
    assert_eq!(batch.tokens, [5, 6, 7, 8]);
    assert_eq!(batch.labels, [6, 7, NONE, 9]);
    assert_eq!(batch.positions, [0, 1, 0, 0]);
}

#[test]
fn every_format_of_text_gives_the_same_documents() {
    let dir = work_dir();
    let expected = ["ab", "cde", "f"].map(ids);
    dir.put("a.jsonl", "\u{feff}{\"text\": \"ab\", \"id\": 1}\r\n\r\n{\"text\": \"cde\"}\r\n{\"text\": \" \"}\n{\"text\": \"f\"}");
    dir.put("snappy.parquet", include_bytes!("../data/text-snappy.parquet"));
    dir.put("zstd.parquet", include_bytes!("../data/text-zstd.parquet"));
    for (name, text) in [
        ("folder/1.txt", "ab"),
        ("folder/2/a.TXT", "\u{feff}cde"),
        ("folder/2/empty.txt", ""),
        ("folder/3.jsonl", "{\"text\": \"f\"}"),
        ("folder/README.md", "not data"),
        ("folder/.cache/hidden.txt", "not data"),
        ("folder/out/merges.txt", "not data"),
    ] {
        dir.put(name, text);
    }
    for file in ["a.jsonl", "snappy.parquet", "zstd.parquet", "folder"] {
        assert_eq!(documents(&dir, &[file]), expected, "{file}");
    }
    dir.put("windows.txt", "\u{feff}a\r\nb\r");
    dir.put("row.npy", npy("|u1", &[2], &[8, 9]));
    assert_eq!(
        documents(&dir, &["windows.txt", "row.npy", "folder/1.txt"]),
        [ids("a\nb\n"), vec![8, 9], ids("ab")]
    );
}

#[test]
fn a_long_text_has_the_tokens_that_it_would_have_in_one_piece() {
    let dir = work_dir();
    // As Llama 2's does, this tokenizer puts a space before its input.
    let mut prepending = tokenizer();
    prepending["normalizer"] = json!({"type": "Prepend", "prepend": " "});
    dir.put("tiny/tokenizer.json", prepending.to_string());
    let words = ["the", "weft é", "\n", "other", "</s>", " ", "with\n\n"];
    let prose =
        Vec::from_iter((0..30_000).map(|index: usize| words[index * index / 3 % words.len()])).join(" ");
    for text in [prose, "theé".repeat(30_000), format!("a{}", "\n".repeat(100_000))] {
        let whole = [open_model(&dir).tokenizer().unwrap().encode(&text).unwrap(), vec![EOS]].concat();
        dir.put("unix.txt", &text);
        dir.put("windows.txt", text.replace('\n', "\r\n"));
        assert!(documents(&dir, &["unix.txt", "windows.txt"]) == [&whole[..], &whole], "{:.20}", text);
    }
}

#[test]
fn bad_text_is_refused_with_its_file_and_place() {
    let dir = work_dir();
    let cases: [(&str, &[u8], &[&str]); 12] = [
        ("cut.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": \"b", &["line 3", "EOF"]),
        ("key.jsonl", b"{\"text\": \"a\"}\n{\"body\": \"b\"}", &["line 2", "neither"]),
        ("number.jsonl", b"{\"text\": 5}", &["line 1", "expected a string"]),
        ("array.json", b"[{\"text\": \"a\"}]", &["line 1", "one JSON object"]),
        ("latin.txt", b"one\ncaf\xe9", &["line 2", "0xe9", "UTF-8"]),
        ("wide.txt", b"\xff\xfea\0", &["UTF-16"]),
        ("unmarked.txt", b"a\0b\0", &["UTF-16"]),
        ("pointer.txt", b"version https://git-lfs.github.com/spec/v1", &["git lfs pull"]),
        ("null.parquet", include_bytes!("../data/text-null.parquet"), &["row 2", "null"]),
        ("short.parquet", b"PAR1", &["cannot be read"]),
        ("table.csv", b"text\na", &["not known"]),
        ("a.jsonl.gz", b"", &["compressed"]),
    ];
    for (name, content, words) in cases {
        dir.put(name, content);
        is_bad_data(&dir, name, &[words, &[name]].concat());
    }
    is_bad_data(&dir, "absent.txt", &["absent.txt cannot be read"]);
    is_bad_data(&dir, "tiny", &["has no data"]);

    let mut small = config();
    small["vocab_size"] = 131.into();
    dir.put("tiny/config.json", small.to_string());
    dir.put("large.jsonl", "{\"text\": \"a\"}\n{\"text\": \"the\"}");
    is_bad_data(&dir, "large.jsonl", &["large.jsonl, line 2", "token 132", "vocabulary of 131"]);
}
