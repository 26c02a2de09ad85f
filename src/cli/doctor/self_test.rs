//! A real handoff between two processes, over each usable transport.

use std::io::{self, Write};

use anyhow::{bail, ensure};
use serde::Serialize;

use crate::cli::handoff::{Instance, Memory, Pools, Prompt, checked_handoff};
use crate::cli::output::{Report, spinner, table};
use crate::cli::process::Launcher;
use crate::model::{Arrangement, Deployment, KvDtype, Model};
use crate::{Config, TransportReport};

/// Small enough to be pinned under the usual memlock limit of 8 MiB.
const TOKENS: u32 = 100;

#[derive(Serialize)]
pub struct SelfTest {
    memory: Memory,
    handoffs: Vec<Trial>,
}

#[derive(Serialize)]
struct Trial {
    transport: String,
    passed: bool,
    /// The path that the bytes took, or why they did not arrive.
    detail: String,
}

impl SelfTest {
    pub fn run(
        launcher: &Launcher,
        config: &Config,
        transports: &[TransportReport],
        memory: Memory,
    ) -> Self {
        let _working = spinner("testing each transport");
        let handoffs = transports.iter().filter_map(|transport| {
            // Between two GPUs of one machine, anything but cuda_ipc is a slow path.
            let lane = (memory == Memory::Cuda && transport.name == "ucx").then_some("cuda_ipc");
            let outcome = match (transport.usable, lane) {
                (true, _) => hand_over(launcher, config, &transport.name, memory, lane),
                (false, Some(lane)) => Err(anyhow::anyhow!("no {lane}: {}", transport.reason)),
                (false, None) => return None,
            };
            Some(Trial {
                transport: transport.name.clone(),
                passed: outcome.is_ok(),
                detail: outcome.unwrap_or_else(|cause| format!("{cause:#}")),
            })
        });
        Self { memory, handoffs: handoffs.collect() }
    }

    pub fn verdict(&self) -> anyhow::Result<()> {
        let failed = self.handoffs.iter().filter(|trial| !trial.passed);
        let failed: Vec<_> = failed.map(|trial| trial.transport.as_str()).collect();
        if self.memory == Memory::Cuda
            && let Err(cause) = crate::cuda::probe()
        {
            bail!("the self-test needs a GPU ({cause}); `--self-test host` tests host memory");
        }
        ensure!(failed.is_empty(), "the self-test failed over {}", failed.join(", "));
        Ok(())
    }
}

fn hand_over(
    launcher: &Launcher,
    config: &Config,
    transport: &str,
    memory: Memory,
    lane: Option<&str>,
) -> anyhow::Result<String> {
    let mut config = config.clone();
    (config.engine.transports, config.engine.allow_fallback) = (vec![transport.into()], false);
    let model = Model::load("qwen2.5-7b", Some(KvDtype::Fp8))?;
    let pools = Pools::fitting(Deployment::new(&model, Arrangement::default())?, TOKENS, 1);
    let start = |side, first_device| {
        Instance::start(launcher, side, &config, Pools { memory, first_device, ..pools.clone() })
    };
    let (mut prefill, mut decode) = (start("prefill", 0)?, start("decode", 1)?);
    let handoff = checked_handoff(&mut prefill, &mut decode, Prompt { seed: 1, tokens: TOKENS })?;
    let path = handoff.ranks.into_iter().find_map(|rank| rank.path);
    lane.map(|lane| check_lane(path.as_deref(), lane)).transpose()?;
    Ok(format!("every byte verified{}", path.map(|path| format!(" ({path})")).unwrap_or_default()))
}

fn check_lane(path: Option<&str>, lane: &str) -> anyhow::Result<()> {
    let path = path.unwrap_or("no lane");
    ensure!(path.starts_with(lane), "UCX chose {path}, not {lane}; see UCX_TLS");
    Ok(())
}

impl Report for SelfTest {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let memory = if self.memory == Memory::Cuda { "GPU" } else { "host" };
        writeln!(out, "\nHandoffs between two processes, on {memory} memory")?;
        let rows = self.handoffs.iter().map(|trial| {
            let verdict = if trial.passed { "passed" } else { "FAILED" };
            [trial.transport.clone(), verdict.to_owned(), trial.detail.clone()]
        });
        table(out, rows)
    }
}

#[cfg(test)]
mod tests {
    use super::check_lane;

    #[test]
    fn only_a_direct_read_over_the_lane_passes() {
        assert!(check_lane(Some("cuda_ipc/cuda"), "cuda_ipc").is_ok());
        for path in ["rc_verbs/mlx5_0:1", "emulated over cuda_ipc/cuda"] {
            assert!(check_lane(Some(path), "cuda_ipc").unwrap_err().to_string().contains(path));
        }
        assert!(check_lane(None, "cuda_ipc").is_err());
    }
}
