//! Finding and loading NVIDIA's libraries: from an environment variable, the loader's path or a Python wheel.

use super::driver::cuda_release;
use crate::Result;
use crate::error::error;
use libloading::Library;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// A library that is loaded at run time.
pub struct Wanted {
    pub name: &'static str,
    /// The environment variable that may hold its path. If it is set, nothing else is tried.
    pub setting: &'static str,
    /// Its file names, as the loader knows them.
    pub files: &'static [&'static str],
    /// Its folders inside `site-packages/nvidia`.
    pub wheel_folders: &'static [&'static str],
    /// The package that has it for CUDA 12, which every supported driver can run.
    pub wheel_for_cuda_12: &'static str,
    /// The package for CUDA 13, which needs a driver of that release.
    pub wheel_for_cuda_13: &'static str,
}

impl Wanted {
    /// Tries the setting, the loader's path, then the wheels of the active environment and of `python3`.
    pub fn load(&self) -> Result<Library> {
        // SAFETY: loading runs the library's initialisers, which is what the user asks for by having it there.
        let open = |path: PathBuf| unsafe { Library::new(path) };
        let Self { name, setting, files, .. } = self;
        if let Some(path) = std::env::var_os(setting) {
            return open(path.clone().into()).map_err(|cause| {
                let cause = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
                error!(Unavailable, "{name} cannot be loaded from {setting}={}: {cause}", path.display())
            });
        }
        let in_wheels = std::iter::once_with(python_paths).flatten().flat_map(|site| {
            let folders = self.wheel_folders.iter().map(move |folder| site.join("nvidia").join(folder));
            folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)))
        });
        files.iter().map(PathBuf::from).chain(in_wheels).find_map(|path| open(path).ok()).ok_or_else(|| {
            let has_cuda_13 = cuda_release().is_ok_and(|release| release >= (13, 0));
            let wheel = if has_cuda_13 { self.wheel_for_cuda_13 } else { self.wheel_for_cuda_12 };
            error!(
                Unavailable,
                "{name} ({}) was not found: `pip install {wheel}`, or set {setting} to its path", files[0]
            )
        })
    }
}

/// The active environments' `site-packages`, then `sys.path` less the current folder.
fn python_paths() -> Vec<PathBuf> {
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
    let libraries = environments.filter_map(|root| PathBuf::from(root).join("lib").read_dir().ok()).flatten();
    let sites = libraries.flatten().map(|python| python.path().join("site-packages"));
    let listing = python_sys_path().unwrap_or_default();
    sites.chain(listing.lines().map(PathBuf::from)).filter(|path| path.is_absolute()).collect()
}

/// The `sys.path` of `python3`, one folder a line. It is empty if Python does not answer in time.
fn python_sys_path() -> std::io::Result<String> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]);
    let mut child = python.stdin(Stdio::null()).stderr(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    // The timeout is polled. Waiting with one would need a SIGCHLD handler, and a library must not replace its
    // program's.
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > TIMEOUT {
            return child.kill().and_then(|()| child.wait()).map(|_| String::new());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    child.stdout.map_or(Ok(String::new()), std::io::read_to_string)
}

/// Declares a struct of a library's functions, and `bind` to look them up.
macro_rules! functions {
    ($(#[$doc:meta])* struct $api:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        struct $api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        impl $api {
            fn bind(wanted: &$crate::cuda::libraries::Wanted) -> $crate::Result<Self> {
                let library = wanted.load()?;
                let missing = |name| $crate::error::error!(Unavailable, "this {} is too old: it has no {name}", wanted.name);
                // SAFETY: the signatures are those of the library's header, and it stays loaded beside them.
                Ok(Self {
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| missing(stringify!($name)))?,)*
                    _library: library,
                })
            }
        }
    };
}
pub(crate) use functions;
