//! PyTorch as a process beside the benchmark. It runs only when asked, so the two take turns on the GPU.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Torch {
    pub version: String,
    process: RefCell<(Child, BufReader<ChildStdout>)>,
}

impl Torch {
    pub fn start() -> Result<Self, String> {
        let mut python = Command::new("python3");
        python
            .args(["-u", "-c", include_str!("../peers/pytorch.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = python.spawn().map_err(|cause| format!("python3: {cause}"))?;
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut torch = Self { version: String::new(), process: (child, answers).into() };
        torch.version = torch.ask("version")?;
        Ok(torch)
    }

    pub fn ask(&self, request: &str) -> Result<String, String> {
        let ((child, answers), mut line) = (&mut *self.process.borrow_mut(), String::new());
        let asked =
            writeln!(child.stdin.as_mut().unwrap(), "{request}").and_then(|()| answers.read_line(&mut line));
        match (asked, line.trim().split_once(' ')) {
            (Ok(_), Some(("ok", answer))) => Ok(answer.into()),
            (Ok(_), Some((_, why))) => Err(why.into()),
            _ => Err("PyTorch did not start, or has ended".into()),
        }
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        let _ = self.process.get_mut().0.wait();
    }
}
