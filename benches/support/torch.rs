//! PyTorch as a process beside the benchmark. It runs only when asked, so the two take turns on the GPU.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use tempfile::NamedTempFile;

const GONE: &str = "PyTorch did not start, or has ended";

pub struct Torch {
    process: RefCell<(Child, BufReader<ChildStdout>)>,
    _script: NamedTempFile,
}

impl Torch {
    /// Starts one of the scripts in `baselines/`, from its text.
    pub fn spawn(script: &str) -> Result<Self, String> {
        let start = || {
            let mut file = NamedTempFile::with_suffix(".py")?;
            file.write_all(script.as_bytes())?;
            let mut python = Command::new("python3");
            python.args(["-u", "-P"]).arg(file.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
            Ok((python.spawn()?, file))
        };
        let (mut child, _script) = start().map_err(|cause: std::io::Error| format!("python3: {cause}"))?;
        let answers = BufReader::new(child.stdout.take().unwrap());
        Ok(Self { process: (child, answers).into(), _script })
    }

    pub fn send(&self, request: &str) -> Result<(), String> {
        writeln!(self.process.borrow_mut().0.stdin.as_mut().unwrap(), "{request}").map_err(|_| GONE.into())
    }

    pub fn receive(&self) -> Result<String, String> {
        let mut line = String::new();
        match (self.process.borrow_mut().1.read_line(&mut line), line.trim().split_once(' ')) {
            (Ok(_), Some(("ok", answer))) => Ok(answer.into()),
            (Ok(_), Some((_, why))) => Err(why.into()),
            _ => Err(GONE.into()),
        }
    }

    pub fn ask(&self, request: &str) -> Result<String, String> {
        self.send(request).and_then(|()| self.receive())
    }

    /// The mean time over `runs` runs of the work that the last request prepared.
    pub fn microseconds(&self, runs: u64) -> f64 {
        self.ask(&format!("time {runs}")).unwrap().parse().unwrap()
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        let _ = self.process.get_mut().0.wait();
    }
}
