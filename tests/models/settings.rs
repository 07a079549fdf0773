//! `run.toml`, flags that have no effect, and what a run records beside its metrics.

use crate::checkpoints::are_the_same;
use crate::fixtures::{WorkDir, assert_near_largest};
use crate::folder::MODEL;
use crate::ranks::{is_refused, runtime, succeeds};

const SETTINGS: &str = "model = \"swiglu\"\nlayers = 1\nd-model = 8 # a comment\nhidden = 16\nbatch = 8\nsteps = 4\n\
                        lr = 2e-2\nbetas = [0.8, 0.9]\nbare = true\nsp = false\ntp = 2\n";

#[test]
fn a_file_gives_the_run_of_its_flags_and_so_does_the_runs_own() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 4 --lr 0.02 --betas 0.8,0.9 --bare --tp 2 --seed 3 --save flags"));
    dir.put("clean.toml", SETTINGS);
    dir.put("notepad.toml", format!("\u{feff}{}", SETTINGS.replace('\n', "\r\n")));
    dir.put("other.toml", SETTINGS.replace("2e-2", "0.5"));
    for (folder, line) in [
        ("clean", "clean.toml --seed 3"),
        ("notepad", "notepad.toml --seed 3"),
        ("overridden", "other.toml --seed 3 --lr 0.02"),
        ("own", "flags/run.toml"),
    ] {
        dir.train(&format!("{line} --save {folder}"));
        are_the_same(&dir, ["flags", folder]);
    }
    for command in ["verify", "plan"] {
        assert!(succeeds(&mut dir.command(&format!("{command} flags/run.toml"))).contains("tp 2"));
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_cause() {
    let dir = WorkDir::new();
    let utf_16 = Vec::from_iter("\u{feff}lr = 1".encode_utf16().flat_map(u16::to_le_bytes));
    for (text, cause) in [
        (&b"d_model = 8"[..], "run.toml: d_model is not a flag of `runtime train`. The nearest is d-model"),
        (b"learning_rate = 1", "The nearest is lr"),
        (b"stesp = 1", "The nearest is steps"),
        (b"[optimizer]\nlr = 1", "[optimizer] is a table"),
        (b"bare = \"yes\"", "must be true or false"),
        (b"lr = [1, 2]", "takes one value"),
        (b"lr = true", "takes a number or a string"),
        (b"steps = -1", "the settings in run.toml count as flags"),
        (b"\nlr = 0,1", "line 2"),
        (&utf_16, "is UTF-16"),
    ] {
        dir.put("run.toml", text);
        is_refused(&mut dir.command("train run.toml --model mlp"), cause);
    }
    dir.put("run.toml", "");
    is_refused(&mut dir.command("train run.toml"), "run.toml names no model");
    is_refused(&mut dir.command("train --config run.toml"), "use `runtime train FILE`");
}

#[test]
fn a_flag_that_has_no_effect_is_named() {
    let dir = WorkDir::new();
    assert_eq!(dir.notes(&format!("train {MODEL} --steps 1 --save d")), "");
    assert!(dir.train(&format!("{MODEL} --steps 2 --resume d")).contains("there is no --save"));
    let preset = "train --d-model 8 --cycles 1";
    let probe = "--cycles 1 --output-dir probed";
    for (line, flags) in [
        (format!("train {MODEL} --steps 1 --sp"), "--sp has"),
        (format!("train {MODEL} --steps 1 --min-lr 1e-5"), "--min-lr has"),
        (format!("train {MODEL} --steps 1 --bare --norm-eps 1"), "--norm-eps has"),
        (format!("train {MODEL} --steps 1 --resume d --init d"), "--init has"),
        (format!("verify {MODEL} --steps 3 --save e"), "--steps, --save have"),
        (format!("plan {MODEL} --lr 1 --resume d"), "--lr, --device, --resume have"),
        (format!("{preset} --config mine"), "--config has"),
        (format!("{preset} --microbatches 2"), "--microbatches has"),
        (format!("{preset} --mode ep_balanced --hidden 8"), "--hidden has"),
        (format!("probe semantics --mode timing --sizes-kib 1 --bytes-mib 1 {probe}"), "--bytes-mib has"),
        (format!("probe collectives --sections numerics --warmups 1 {probe}"), "--warmups has"),
    ] {
        let notes = dir.notes(&line);
        assert!(notes.contains(&format!("{flags} no effect")), "{line}: {notes}");
    }
    is_refused(&mut dir.command("plan --init d"), "--model");
    let planned = |flags: &str| succeeds(&mut dir.command(&format!("plan --json {flags}")));
    assert_eq!(planned("--model swiglu --init d --batch 8"), planned(MODEL));
    assert_eq!(planned("--resume d"), planned(MODEL));
}

#[test]
fn the_learning_rate_stays_at_its_peak_and_falls_to_its_minimum() {
    let dir = WorkDir::new();
    let run = format!("{MODEL} --lr 1 --min-lr 0.2 --lr-warmup 2 --steps 10 --optimizer sgd --clip 0.01");
    let cosine = |part: f64| 0.2 + 0.4 * (1.0 + (std::f64::consts::PI * part / 4.0).cos());
    let [a, b, c] = [1.0, 2.0, 3.0].map(cosine);
    dir.train(&format!("{run} --lr-decay-steps 4 --save cosine"));
    assert_near_largest(
        "cosine",
        &dir.column("cosine", "lr"),
        &[0.5, 1.0, 1.0, a, b, c, 0.2, 0.2, 0.2, 0.2],
        1e-6,
    );
    dir.train(&format!("{run} --lr-decay-steps 4 --lr-schedule wsd --save wsd"));
    assert_near_largest("wsd", &dir.column("wsd", "lr"), &[0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, a, b, c], 1e-6);
    dir.train("--resume wsd --steps 16");
    assert_near_largest("longer", &dir.column("wsd", "lr")[10..], &[1.0, 1.0, 1.0, a, b, c], 1e-6);
    is_refused(&mut dir.command(&format!("train {MODEL} --lr 0.1 --min-lr 0.2")), "--min-lr 0.2 is more");
}

#[test]
fn the_report_has_the_whole_history_and_a_users_text_stays_text() {
    let dir = WorkDir::new();
    dir.put("<b>&/report.html", "mine");
    dir.train(&format!("{MODEL} --steps 3 --save <b>&"));
    dir.train("--resume <b>& --steps 7");
    let page = dir.text("<b>&/report.html");
    assert!(page.contains("<h1>&lt;b&gt;&amp;</h1>") && page.contains("Finished at step 7 of 7"), "{page}");
    assert!(
        !["<b>", "<script", "http:", "https:", "refresh"].iter().any(|part| page.contains(part)),
        "{page}"
    );
    assert_eq!(page.matches("<circle").count(), 4 * 7);
    assert_eq!(dir.text("<b>&/earlier-1/report.html"), "mine");
}

#[test]
fn the_event_file_has_each_steps_loss_in_sound_frames() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 3 --save d"));
    let mut names =
        dir.path("d").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let file =
        dir.read(&format!("d/{}", names.find(|name| name.starts_with("events.out.tfevents.")).unwrap()));
    let crc = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let mut losses = Vec::new();
    let mut rest = &file[..];
    while let Some((length, after)) = rest.split_first_chunk::<8>() {
        let (event, after_event) = after[4..].split_at(u64::from_le_bytes(*length) as usize);
        assert!(after[..4] == crc(length) && after_event[..4] == crc(event));
        let tagged = event.windows(15).find_map(|window| window.strip_prefix(b"train/loss\x15"));
        losses.extend(tagged.map(bytemuck::pod_read_unaligned::<f32>));
        rest = &after_event[4..];
    }
    assert_eq!(losses, Vec::from_iter(dir.column("d", "loss").into_iter().map(|loss| loss as f32)));
}

#[test]
fn the_help_leads_with_the_model_and_ends_with_the_presets() {
    let help = succeeds(&mut runtime("train -h"));
    let flags =
        Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()));
    assert_eq!(flags[..4], ["model", "data", "eval-data", "save"]);
    assert_eq!(flags[flags.len() - 4..], ["mode", "warmup", "cycles", "config"]);
}
