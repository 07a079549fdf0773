//! The `runtime` command.

use warpweave::launch::{QUEUES, RankEnv};

fn main() -> std::process::ExitCode {
    if !RankEnv::find().is_ok_and(|rank_env| rank_env.is_some_and(|rank_env| rank_env.world > 1)) {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(QUEUES, "32") };
    }
    warpweave::cli::main()
}
