//! `runtime probe`, run as a user would run it.

use crate::ranks::{NCCL, flags, is_refused, runtime, succeeds, turn};
use crate::{has_columns, table};
use tempfile::TempDir;
use warpweave::launch::Backend;
use warpweave::tools::row::Row;

everywhere!(
    a_call_is_complete_after_the_host_has_waited,
    a_wait_holds_one_stream_and_not_the_host,
    every_contract_holds,
    the_sweep_finds_no_wrong_element,
);

fn probe(backend: Backend, arguments: &str) -> TempDir {
    let _turn = turn(backend);
    let folder = tempfile::tempdir().unwrap();
    succeeds(runtime(&format!("probe {arguments} {} --output-dir", flags(backend))).arg(folder.path()));
    folder
}

fn all_ranks(folder: &TempDir, ending: &str) -> Vec<Row> {
    (0..4).flat_map(|rank| table(folder.path().join(format!("rank{rank}{ending}.csv")))).collect()
}

fn a_call_is_complete_after_the_host_has_waited(backend: Backend) {
    let rows = all_ranks(
        &probe(backend, "semantics --mode timing --sizes-kib 1,1025 --cycles 2 --blocking-wait"),
        "",
    );
    has_columns(
        &rows,
        "rank,cycle,size_bytes,mode,blocking_wait,host_call_us,host_enqueue_us,host_wait_or_sync_us,\
         stream_dependency_us,completed_after_enqueue,completed_after_wait,correct",
    );
    assert_eq!(rows.len(), 4 * 2 * 3 * 2);
    for row in rows {
        let completed = if row.text("mode") == "sync_api" { "nan" } else { "1.0" };
        assert_eq!(["completed_after_wait", "correct"].map(|name| row.text(name)), [completed, "True"]);
        assert_eq!(row.holds("times_meaningful"), backend != NCCL);
    }
}

#[test]
fn pytorchs_setting_selects_the_blocking_wait() {
    for (setting, expected) in [("1", "True"), ("0", "False")] {
        let folder = tempfile::tempdir().unwrap();
        let mut command =
            runtime("probe semantics --mode timing --sizes-kib 1 --cycles 1 --device cpu --output-dir");
        succeeds(command.arg(folder.path()).env("TORCH_NCCL_BLOCKING_WAIT", setting));
        assert!(all_ranks(&folder, "").iter().all(|row| row.text("blocking_wait") == expected));
    }
}

fn a_wait_holds_one_stream_and_not_the_host(backend: Backend) {
    let folder =
        probe(backend, "semantics --mode stream-scope --bytes-mib 1 --cycles 1 --sleep-cycles 2000000000");
    let rows = all_ranks(&folder, "");
    has_columns(
        &rows,
        "rank,cycle,size_bytes,sleep_cycles,host_wait_us,sleep_gpu_us,completed_after_wait,\
         free_stream_finished_before_wait_stream,correct",
    );
    for row in rows {
        let seen = ["completed_after_wait", "free_stream_finished_before_wait_stream", "correct"];
        assert_eq!(seen.map(|name| row.text(name)), ["False", "True", "True"]);
    }
}

fn every_contract_holds(backend: Backend) {
    let small = "--cycles 2 --warmups 1 --decode-collectives 2 --fragmentation-mib 1 --fragment-counts 1,4";
    let folder = probe(backend, &format!("collectives {small}"));
    let files = [
        (
            "async",
            6,
            "size_bytes,cycle,host_enqueue_us,host_wait_us,host_to_gpu_complete_us,gpu_dependency_us,\
                      work_completed_after_return,event_ready_after_wait,correct",
        ),
        ("decomposition", 12, "size_bytes,mode,cycle,duration_us,correct"),
        (
            "fragmentation",
            4,
            "total_bytes,fragment_count,fragment_bytes,cycle,duration_us,per_collective_us,\
                              logical_payload_GBs,correct",
        ),
        (
            "decode",
            8,
            "tokens,hidden_size,dtype,message_bytes,collectives,cycle,duration_us,per_collective_us,correct",
        ),
        (
            "numerics",
            72,
            "case_id,scenario,rank_values,expected_real_sum,fp16_result,fp32_result,fp16_abs_error,\
                          fp32_abs_error,fp16_matches_real_sum,fp32_matches_real_sum",
        ),
        ("contracts", 36, "section,name,correct,detail"),
    ];
    let [_, _, fragmentation, decode, numerics, contracts] = files.map(|(name, count, columns)| {
        let rows = all_ranks(&folder, &format!("_{name}"));
        has_columns(&rows, &format!("rank,world_size,{columns}"));
        assert_eq!(rows.len(), 4 * count, "{name}");
        rows
    });
    assert!(contracts.iter().all(|row| row.holds("correct")));
    assert!(fragmentation[..4].iter().map(|row| row.text("fragment_count")).eq(["1", "4", "4", "1"]));
    assert!(decode.iter().all(|row| row.number("graph_duration_us").is_nan() == (backend == Backend::Cpu)));
    assert_eq!(numerics[13].text("rank_values"), "-2048/2048/0/1");
    // NCCL rounds to f16 after each addition, and our sums round once.
    assert_eq!(numerics.iter().all(|row| row.holds("fp16_matches_real_sum")), backend != NCCL);
}

fn the_sweep_finds_no_wrong_element(backend: Backend) {
    for dtype in &["bf16", "f16", "f32"][..if backend == NCCL { 1 } else { 3 }] {
        // Over NCCL a call is slow. The other backends make enough calls that the host must wait for the device.
        let cycles = if backend == NCCL { 1 } else { 70 };
        let sizes = "--min-bytes 20 --max-bytes 500000 --factor 25000";
        let folder = probe(
            backend,
            &format!("sweep --world-size 3 --dtype {dtype} {sizes} --warmups 1 --cycles {cycles}"),
        );
        let rows = table(folder.path().join("sweep.csv"));
        assert_eq!(rows.len(), 5 * 2);
        for (rows, factor) in rows.chunks(2).zip([4.0 / 3.0, 2.0 / 3.0, 2.0 / 3.0, 2.0 / 3.0, 1.0]) {
            for row in rows {
                let [size, time, algorithm, bus] =
                    ["size_bytes", "time_us", "algbw_GBs", "busbw_GBs"].map(|name| row.number(name));
                assert!(
                    (algorithm * time * 1e3 / size - 1.0).abs() < 1e-9
                        && (bus / algorithm - factor).abs() < 1e-9
                );
                assert_eq!(row.text("wrong"), "0");
                assert_eq!(size % 6.0, 0.0);
            }
        }
    }
}

#[test]
fn the_smallest_and_largest_worlds_run() {
    for world in [1, 64] {
        probe(
            Backend::Cpu,
            &format!("sweep --world-size {world} --dtype bf16 --max-bytes 1024 --cycles 1 --warmups 0"),
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let cases = [
        ("semantics --mode timing --cycles 0", "--cycles is 0"),
        ("semantics --mode timing --sizes-kib 1,0", "a size in --sizes-kib is 0"),
        ("semantics --mode timing --sizes-kib 18446744073709551615", "must be from 1 to"),
        ("semantics --mode timing --sizes-kib 1000000000", "do not fit in memory"),
        ("semantics --mode stream-scope --blocking-wait", "drop --blocking-wait"),
        ("semantics --mode stream-scope --bytes-mib 0", "--bytes-mib is 0"),
        ("semantics --mode stream-scope --timeout 0.1", "may outlast"),
        ("collectives --sections async,latency", "latency"),
        ("collectives --world-size 2", "numerics needs 4 ranks"),
        ("collectives --world-size 3 --sections decomposition", "over 3 ranks"),
        ("collectives --cpu-affinity 0", "names 1 CPUs for 4 ranks"),
        ("collectives --cpu-affinity 99999,0,0,0", "names CPU 99999"),
        ("collectives --decode-collectives 0", "--decode-collectives is 0"),
        ("collectives --fragment-counts 3", "3 equal fragments"),
        ("collectives --fragment-counts 0", "--fragment-counts is 0"),
        ("sweep --world-size 0", "--world-size"),
        ("sweep --factor 1", "--factor is 1"),
        ("sweep --min-bytes 15", "an element for each rank"),
        ("sweep --max-bytes 16", "more than --max-bytes"),
        ("sweep", "/proc/results cannot be written to"),
    ];
    for (arguments, cause) in cases {
        is_refused(
            &mut runtime(&format!("probe {arguments} --device cpu --output-dir /proc/results")),
            cause,
        );
    }
}
