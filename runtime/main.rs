//! The `runtime` command.

use warpweave::launch::{QUEUES, Seat};

fn main() -> std::process::ExitCode {
    if !Seat::find().is_ok_and(|seat| seat.is_some_and(|seat| seat.world > 1)) {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(QUEUES, "32") };
    }
    warpweave::cli::main()
}
