//! The `runtime` command.

fn main() -> std::process::ExitCode {
    // SAFETY: there is no other thread yet.
    unsafe { warpweave::launch::reserve_hardware_queues() };
    warpweave::cli::main()
}
