//! Signal handling. SIGINT, SIGTERM and SIGHUP end the process at once, unless it has state to save: then the first is
//! a request to stop, and a second SIGINT or SIGTERM ends it. SIGBUS, which comes when a mapped file has been
//! truncated, ends it with a message.

use libc::{SIGBUS, SIGHUP, SIGINT, SIGTERM, SIGUSR1, c_int};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

/// The signal with which a parent forwards a stop request to its ranks. It never counts as a second signal, so a Ctrl-C
/// that reaches both parent and rank counts once.
const PASSED_ON: c_int = SIGUSR1;
/// `timeout` and some launchers send a signal to the process and then to its group. A repeat this soon counts once.
const REPEAT_MS: u64 = 20;

static DEFERRED: AtomicBool = AtomicBool::new(false);
static REQUESTED: AtomicBool = AtomicBool::new(false);
static FIRST_SIGNAL: AtomicI32 = AtomicI32::new(0);
static FIRST_MS: AtomicU64 = AtomicU64::new(0);

/// Makes SIGINT and SIGTERM end the process, also where it is a container's first process and has no default action.
/// SIGBUS ends it with a message.
pub fn exit_on_signals() {
    [SIGINT, SIGTERM].into_iter().for_each(install);
    // SAFETY: see the handler.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = name_shortened_file as extern "C" fn(_, _, _) as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(SIGBUS, &raw const action, std::ptr::null_mut());
    }
}

/// From now on the first signal only sets [`stop_requested`]. A run with state to save calls it before
/// [`super::Job::run`].
pub fn defer_first_signal() {
    DEFERRED.store(true, SeqCst);
    [SIGINT, SIGTERM, PASSED_ON].into_iter().for_each(install);
    // SAFETY: it only reads the action into a local.
    let is_under_nohup = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    if !is_under_nohup {
        install(SIGHUP);
    }
    mask_requests(libc::SIG_UNBLOCK);
}

/// Whether this process has been asked to stop. Ranks may learn of it at different steps, so they must agree on one.
pub fn stop_requested() -> bool {
    REQUESTED.load(SeqCst)
}

/// Starts a command's process with [`PASSED_ON`] blocked, so that an early stop request stays pending until the process
/// has installed its handler.
pub(super) fn hold_requests(command: &mut Command) {
    // SAFETY: changing the mask is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            mask_requests(libc::SIG_BLOCK);
            Ok(())
        });
    }
}

/// Asks a child that has not been waited for to stop.
pub(super) fn pass_on(child: &Child) {
    // SAFETY: it only sends a signal.
    unsafe { libc::kill(child.id() as libc::pid_t, PASSED_ON) };
}

fn mask_requests(how: c_int) {
    // SAFETY: the set is a local.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, PASSED_ON);
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}

fn install(signal: c_int) {
    // SAFETY: the handler uses only atomics and calls that are safe in one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handle as extern "C" fn(c_int) as usize;
        action.sa_flags = libc::SA_RESTART | libc::SA_NODEFER;
        libc::sigaction(signal, &raw const action, std::ptr::null_mut());
    }
}

extern "C" fn handle(signal: c_int) {
    // A terminal that closes sends SIGHUP, and so does its shell. So a repeated SIGHUP does not end the process.
    if ![PASSED_ON, SIGHUP].contains(&signal) && (!DEFERRED.load(SeqCst) || is_second(signal)) {
        // SAFETY: all three are safe in a handler. Dying of the signal tells a calling shell to stop too.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::_exit(128 + signal);
        }
    }
    REQUESTED.store(true, SeqCst);
}

/// Reports the file whose map the faulting address lies in, and exits. The signal comes from a read of that map, and never
/// from inside the allocator, so this handler may allocate.
extern "C" fn name_shortened_file(signal: c_int, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the kernel passes a valid description of the fault.
    let address = unsafe { (*info).si_addr() } as usize;
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let file = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(&line[line.find('/')?..]).filter(|_| range.contains(&address))
    });
    // SAFETY: none of these calls takes a pointer but `write`, whose bytes are a local's.
    unsafe {
        let Some(file) = file else {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            return;
        };
        // Several threads may be reading the file. The first one ends the process.
        while REPORTED.swap(true, SeqCst) {
            libc::pause();
        }
        let message = format!(
            "error: {file} was shortened, or could not be read, while it was in use. Any checkpoint is as it was\n"
        );
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1);
    }
}

fn is_second(signal: c_int) -> bool {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes the local, and is safe in a handler.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    let now = time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000;
    let first_ms = FIRST_MS.compare_exchange(0, now, SeqCst, SeqCst).err().unwrap_or(now);
    let first = FIRST_SIGNAL.compare_exchange(0, signal, SeqCst, SeqCst).err().unwrap_or(signal);
    first != signal || now.saturating_sub(first_ms) > REPEAT_MS
}
