//! The settings of this machine that decide which transports work, and how fast.

use std::fs;
use std::io::{self, Write};

use serde::Serialize;

use crate::cli::output::{Report, count, table};
use crate::config::ByteSize;
use crate::settings::memory_limit;
use crate::transport::AllocatorGuard;

/// Each field is a sentence for an operator.
#[derive(Serialize)]
pub struct Machine {
    system: String,
    memory: String,
    gpus: String,
    memlock: String,
    yama: String,
    huge_pages: String,
    allocator: String,
    secret: String,
}

impl Machine {
    pub fn examine() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let kernel = read("/proc/sys/kernel/osrelease");
        Self {
            system: format!("Linux {}, {}", kernel.trim(), count(cores, "core")),
            memory: memory_limit().map_or("unknown".into(), |bytes| {
                format!("{}, within any cgroup's limit", indicatif::BinaryBytes(bytes))
            }),
            gpus: match crate::cuda::probe() {
                Ok(report) => report.to_string(),
                Err(cause) => format!("none: {cause}"),
            },
            memlock: memlock(&read("/proc/self/limits")),
            yama: yama(&read("/proc/sys/kernel/yama/ptrace_scope")).into(),
            huge_pages: huge_pages(&read("/sys/kernel/mm/transparent_hugepage/enabled")).into(),
            allocator: match AllocatorGuard::from_env().part("an RDMA transport", true).check() {
                Ok(()) => "PyTorch's settings suit every transport".into(),
                Err(refusal) => refusal.to_string(),
            },
            secret: match std::env::var_os("KVFERRY_SECRET") {
                Some(secret) if !secret.is_empty() => "KVFERRY_SECRET is set",
                _ => "KVFERRY_SECRET is not set; between hosts, set it or `secret_file`",
            }
            .into(),
        }
    }
}

fn memlock(limits: &str) -> String {
    let limit = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"));
    let soft = limit.and_then(|limit| limit.split_whitespace().next()).unwrap_or("unknown");
    match soft.parse() {
        Ok(bytes) => format!(
            "{}; RDMA pins the whole cache, so for it set `ulimit -l unlimited` \
             (Docker: `--ulimit memlock=-1`)",
            ByteSize(bytes)
        ),
        Err(_) => soft.to_owned(),
    }
}

fn yama(ptrace_scope: &str) -> &'static str {
    match ptrace_scope.trim() {
        "" => "absent; processes of one user can read each other",
        "0" => "ptrace_scope 0; processes of one user can read each other",
        "1" => "ptrace_scope 1; for shm, set `transport.shm.allow_ptrace = true` on prefill",
        "2" => "ptrace_scope 2; shm needs CAP_SYS_PTRACE, or `sysctl kernel.yama.ptrace_scope=1`",
        _ => "ptrace_scope 3; shm cannot work until a reboot",
    }
}

fn huge_pages(enabled: &str) -> &'static str {
    match enabled.split(['[', ']']).nth(1) {
        Some("always") => "always",
        Some("madvise") => "on request (madvise)",
        _ => "off; copies between host caches are slower without them",
    }
}

impl Report for Machine {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let rows = [
            ("system", &self.system),
            ("memory", &self.memory),
            ("GPUs", &self.gpus),
            ("memlock", &self.memlock),
            ("Yama", &self.yama),
            ("huge pages", &self.huge_pages),
            ("allocator", &self.allocator),
            ("secret", &self.secret),
        ];
        table(out, rows.map(|(name, finding)| [name.to_owned(), finding.clone()]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finite_memlock_limit_gets_advice() {
        let limits = |soft| format!("Max open files 1 2 files\nMax locked memory  {soft}  9 bytes");
        assert_eq!(memlock(&limits("unlimited")), "unlimited");
        let advice = memlock(&limits("8388608"));
        assert!(advice.starts_with("8MiB; ") && advice.contains("ulimit -l"), "{advice}");
    }

    #[test]
    fn the_bracketed_huge_page_mode_is_the_one_in_force() {
        assert_eq!(huge_pages("[always] madvise never\n"), "always");
        assert_eq!(huge_pages("always [madvise] never\n"), "on request (madvise)");
        assert!(huge_pages("always madvise [never]\n").starts_with("off"));
    }
}
