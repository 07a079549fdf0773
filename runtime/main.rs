//! The `runtime` command.

fn main() -> std::process::ExitCode {
    // Ranks that share a GPU deadlock when their streams share a hardware queue, and the default is 8 queues.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    warpweave::cli::main()
}
