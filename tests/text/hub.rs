//! Hub names, against a mock hub on localhost.

use crate::fixtures::WorkDir;
use crate::ranks::{is_refused, succeeds};
use crate::support::*;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

const SNAPSHOT: &str = "home/hub/models--owner--tiny/snapshots/abc123";
const FILES: [&str; 5] =
    ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"];

/// What the mock does next, and the paths that it has been asked for.
#[derive(Default)]
struct HubState {
    cuts_weights: bool,
    is_down: bool,
    requests: Vec<String>,
}

/// Serves the files in a folder as `owner/tiny`, to requests that have the token `secret`.
fn serve(folder: PathBuf, state: Arc<Mutex<HubState>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let path = request[0].split(' ').nth(1).unwrap();
            let mut state = state.lock().unwrap();
            state.requests.push(path.into());
            let (status, body) = if state.is_down {
                (503, Vec::new())
            } else if !request.iter().any(|line| line.eq_ignore_ascii_case("authorization: Bearer secret")) {
                (401, Vec::new())
            } else if path == "/api/models/owner/tiny/revision/main" {
                let files = FILES.map(|name| serde_json::json!({ "rfilename": name }));
                (200, serde_json::json!({"sha": "abc123", "siblings": files}).to_string().into())
            } else if let Some(file) = path.strip_prefix("/owner/tiny/resolve/abc123/") {
                (200, std::fs::read(folder.join(file)).unwrap())
            } else {
                (404, Vec::new())
            };
            let sent = if state.cuts_weights && path.ends_with(".safetensors") {
                body.len() / 2
            } else {
                body.len()
            };
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(&body[..sent]).unwrap();
        }
    });
    endpoint
}

fn evaluate(dir: &WorkDir, endpoint: &str, model: &str) -> Command {
    let mut command = dir.command(&format!("eval --model {model} --data a.txt --json"));
    command.env_clear().env("HF_ENDPOINT", endpoint).env("HF_HOME", dir.path("home"));
    command
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let dir = work_dir();
    dir.put("a.txt", "the loom");
    dir.train(&format!("{RANDOM} --data a.txt --save served"));
    let state = Arc::<Mutex<HubState>>::default();
    let endpoint = serve(dir.path("served"), state.clone());
    let by_name = || evaluate(&dir, &endpoint, "owner/tiny");
    let requests = || std::mem::take(&mut state.lock().unwrap().requests);
    let expected = succeeds(&mut evaluate(&dir, &endpoint, "served"));

    is_refused(by_name().env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE");
    for mistyped in ["tiny/absent", "./owner/tiny", "a/b/c", "owner/config.json"] {
        is_refused(&mut evaluate(&dir, &endpoint, mistyped), "no file or folder");
    }
    assert!(requests().is_empty());
    is_refused(&mut by_name(), "HF_TOKEN");
    is_refused(evaluate(&dir, &endpoint, "owner/other").env("HF_TOKEN", "secret"), "HTTP 404");

    state.lock().unwrap().cuts_weights = true;
    let cut = by_name().env("HF_TOKEN", "secret").output().unwrap();
    assert!(
        cut.status.code() == Some(1) && String::from_utf8_lossy(&cut.stderr).contains("broke off"),
        "{cut:?}"
    );
    assert_eq!(dir.path(SNAPSHOT).read_dir().unwrap().count(), 1);

    state.lock().unwrap().cuts_weights = false;
    requests();
    assert_eq!(succeeds(by_name().env("HF_TOKEN", "secret")), expected);
    assert_eq!(requests().len(), 4);
    assert_eq!(dir.read("home/hub/models--owner--tiny/refs/main"), b"abc123");
    assert!(dir.read(&format!("{SNAPSHOT}/model.safetensors")) == dir.read("served/model.safetensors"));

    dir.put("home/token", "secret\n");
    let logged_in = by_name().output().unwrap();
    assert!(logged_in.stdout == expected.as_bytes() && logged_in.stderr.is_empty(), "{logged_in:?}");
    assert_eq!(requests(), ["/api/models/owner/tiny/revision/main"]);
    assert_eq!(succeeds(by_name().env("HF_HUB_OFFLINE", "1")), expected);
    assert!(requests().is_empty());

    state.lock().unwrap().is_down = true;
    let cached = by_name().output().unwrap();
    assert!(
        cached.stdout == expected.as_bytes()
            && String::from_utf8_lossy(&cached.stderr).contains("using the cached")
    );
}
