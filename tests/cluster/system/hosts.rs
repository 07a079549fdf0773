//! Two hosts on different subnets, made of Linux namespaces. The test's own namespace is the router between them.

use crate::processes::{PATIENCE, Process, rerun_as, under};
use crate::ranks::succeeds;
use std::process::Command;
use tempfile::TempDir;

/// The role of the test's process inside its namespaces.
pub const INSIDE: &str = "inside";
pub const NAMES: [&str; 2] = ["gpu1", "gpu2"];
pub const ADDRESSES: [&str; 2] = ["10.1.0.2", "10.2.0.2"];
/// The router's address on the first subnet.
pub const ROUTER: &str = "10.1.0.1";

/// Runs this test again in namespaces of its own. Nothing in them reaches the machine's network, and the kernel ends
/// all of their processes with the test. It fails with the reason if it lacks one of `programs`, or the right to do that.
pub fn run_inside(programs: &[&str]) {
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    for program in ["unshare", "nsenter", "ip"].iter().chain(programs) {
        assert!(
            std::env::split_paths(&path).any(|folder| folder.join(program).exists()),
            "this test needs `{program}`, which is not installed: docs/developing.md lists the packages"
        );
    }
    let mut unshare =
        vec!["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"];
    // SAFETY: it takes no argument.
    if unsafe { libc::geteuid() } != 0 {
        unshare.extend(["--user", "--map-current-user", "--keep-caps"]);
    }
    let trial = under(&unshare, &Command::new("true")).output().unwrap();
    let refusal = String::from_utf8_lossy(&trial.stderr);
    assert!(trial.status.success(), "this test needs root or user namespaces, to make its hosts: {refusal}");

    // The shell is the first process there, and collects the orphans.
    unshare.extend(["sh", "-c", "\"$@\"; exit", "sh"]);
    let mut command = under(&unshare, &rerun_as(INSIDE));
    // The tests may themselves run in a Slurm job.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SLURM_")) {
        command.env_remove(name);
    }
    Process::start(command.env("PATH", path).env("STAND_IN_NETWORK", "1")).ends(
        10 * PATIENCE,
        0,
        &["1 passed"],
    );
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    command
}

/// Each host has its own name, network and /dev/shm.
pub struct Hosts {
    /// A process on each, which keeps its namespaces.
    pub keepers: [Process; 2],
    pub folder: TempDir,
}

impl Hosts {
    /// Call it only under [`run_inside`].
    pub fn new() -> Self {
        assert_eq!(std::os::unix::process::parent_id(), 1, "this is not a test's own namespace");
        let folder = tempfile::tempdir().unwrap();
        let names = folder.path().join("hosts");
        let lines = format!(
            "127.0.0.1 localhost\n{ROUTER} router\n{} {}\n{} {}\n",
            ADDRESSES[0], NAMES[0], ADDRESSES[1], NAMES[1]
        );
        std::fs::write(&names, lines).unwrap();
        succeeds(&mut shell(&format!(
            "hostname router; mount --bind {} /etc/hosts; mount -t tmpfs none /dev/shm; ip link set lo up",
            names.display()
        )));
        let keepers = NAMES.map(|name| {
            let script =
                format!("hostname {name}; mount -t tmpfs none /dev/shm; echo ready; exec sleep infinity");
            let keeper =
                Process::start(&mut under(&["unshare", "--net", "--uts", "--mount"], &shell(&script)));
            keeper.wait_for_output("ready");
            keeper
        });
        let this = Self { keepers, folder };
        for (host, subnet) in [(0, "10.1.0"), (1, "10.2.0")] {
            let keeper = this.keepers[host].id();
            succeeds(&mut shell(&format!(
                "ip link add link{host} type veth peer name eth0 netns {keeper}
                 ip address add {subnet}.1/24 dev link{host}; ip link set link{host} up"
            )));
            let script = format!(
                "ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up; ip route add default via {subnet}.1",
                ADDRESSES[host]
            );
            succeeds(&mut this.on(host, &shell(&script)));
        }
        this.set_ip_forwarding(true);
        this
    }

    /// Turns forwarding between the subnets on or off.
    pub fn set_ip_forwarding(&self, forwards: bool) {
        std::fs::write("/proc/sys/net/ipv4/ip_forward", if forwards { "1" } else { "0" }).unwrap();
    }

    /// A command on one of the hosts.
    pub fn on(&self, host: usize, command: &Command) -> Command {
        let keeper = self.keepers[host].id().to_string();
        under(&["nsenter", "--target", &keeper, "--net", "--uts", "--mount"], command)
    }

    /// Writes a shell script into the hosts' shared folder, and returns its path.
    pub fn script(&self, name: &str, text: &str) -> String {
        use std::os::unix::fs::PermissionsExt;
        let path = self.folder.path().join(name);
        std::fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        path.display().to_string()
    }
}
