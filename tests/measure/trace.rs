//! `runtime train --trace`.

use crate::ranks::{PEER, flags, is_refused, runtime, succeeds, turn};
use crate::table;
use serde_json::Value;
use warpweave::launch::Backend;
use warpweave::train::Trace;

everywhere!(a_trace_has_every_rank_on_one_clock);

fn a_trace_has_every_rank_on_one_clock(backend: Backend) {
    let _turn = turn(backend);
    let folder = tempfile::tempdir().unwrap();
    let name = "../\"a\",\n<b>";
    let arguments =
        "--pp-microbatches 2 --d-model 64 --hidden 64 --warmup 1 --cycles 2 --trace t.json --output-dir rows";
    succeeds(
        runtime(&format!("train {arguments} {} --config", flags(backend))).arg(name).current_dir(&folder),
    );
    let trace: Value = serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
    assert_eq!(trace["otherData"]["config"], name);
    // Timing every op adds no row to the timeline.
    let timeline = table(folder.path().join("rows/timeline_rank0.csv"));
    assert!(timeline.len() == 2 * 4 && timeline.iter().all(|row| row.text("config") == name));

    let spans = |rank: usize, key: &str, value: Value| -> Vec<&Value> {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        events.filter(|event| event["ph"] == "X" && event["pid"] == rank && event[key] == value).collect()
    };
    let start = |span: &Value| span["ts"].as_f64().unwrap();
    let end = |span: &Value| start(span) + span["dur"].as_f64().unwrap();
    for rank in 0..4 {
        let streams = [0, 1].map(|stream| spans(rank, "tid", stream.into()));
        assert!(
            streams.iter().all(|stream| stream.is_sorted_by(|a, b| end(a) <= start(b) + 1e-3)),
            "rank {rank}"
        );
        let collectives = streams.iter().flatten().filter(|span| span["args"]["computes"] == false);
        assert_eq!(collectives.count(), 2 * 5);
        // Over peer memory, collectives this small stay on the compute stream.
        assert_eq!(streams[1].len(), if backend == PEER { 0 } else { 2 * 5 });
    }
    // No message arrives before it is sent.
    let messages = |rank, name: &str| spans(rank, "name", name.into()).into_iter();
    let pairs: Vec<_> = messages(0, "Send in pp0").zip(messages(1, "Recv in pp0")).collect();
    assert_eq!(pairs.len(), 2 * 2);
    for (send, receive) in pairs {
        assert!(
            send["args"] == receive["args"] && send["cat"] == "forward" && start(send) <= end(receive) + 1.0
        );
    }
}

#[test]
fn a_models_trace_has_its_last_three_steps() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "--model swiglu --d-model 8 --hidden 8 --pp 2 --microbatches 2 --steps 5 --trace t.json";
    succeeds(runtime(&format!("train --device cpu {arguments}")).current_dir(&folder));
    let trace: Trace = serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
    for (rank, layers) in [(0, [1, 0]), (1, [3, 2])] {
        let updates = trace.spans().filter(|span| span.rank == rank && span.name == "AdamW");
        let mut found: Vec<_> = updates.map(|span| (span.args.iteration, span.args.layer.unwrap())).collect();
        found.dedup();
        assert_eq!(found, (0..3).flat_map(|step| layers.map(|layer| (step, layer))).collect::<Vec<_>>());
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_refused_before_the_run() {
    is_refused(&mut runtime("train --device cpu --trace /proc/t.json"), "/proc cannot be written to");
    is_refused(&mut runtime("train --device cpu --model mlp --trace /proc"), "does not name a file");
}
