//! A real handoff between two processes, over each usable transport.

use std::io::{self, Write};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Serialize;

use crate::cli::handoff::{Instance, Memory, Pools, Prompt, checked_handoff, distinct};
use crate::cli::output::{Report, spinner, table};
use crate::cli::process::Launcher;
use crate::model::{Arrangement, Deployment, KvDtype, Model};
use crate::{Config, TransportReport};

/// Small enough to be pinned under the usual memlock limit of 8 MiB.
const TOKENS: u32 = 100;
const GPU_TRANSPORT: &str = "cuda_ipc";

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
        let mut handoffs = Vec::new();
        for TransportReport { name, usable, reason, .. } in transports {
            let mut record = |outcome: anyhow::Result<String>| {
                let passed = outcome.is_ok();
                let detail = outcome.unwrap_or_else(|cause| format!("{cause:#}"));
                handoffs.push(Trial { transport: name.clone(), passed, detail });
            };
            let rig = Rig::new(launcher, config, name, memory);
            match (name == GPU_TRANSPORT, memory == Memory::Cuda, usable) {
                (true, true, true) => {
                    record(rig.hand_over_and_kill(false));
                    record(rig.hand_over_and_kill(true));
                }
                // Between two GPUs of one node, anything else is a slow path.
                (true, true, false) => record(Err(anyhow!("{reason}"))),
                (false, _, true) => record(rig.hand_over()),
                (true, false, _) | (false, _, false) => {}
            }
        }
        Self { memory, handoffs }
    }

    pub fn verdict(&self) -> anyhow::Result<()> {
        let failed = self.handoffs.iter().filter(|trial| !trial.passed);
        let failed = distinct(failed.map(|trial| &trial.transport)).replace('+', ", ");
        if self.memory == Memory::Cuda
            && let Err(cause) = crate::cuda::probe()
        {
            bail!("the self-test needs a GPU ({cause}); `--self-test host` tests host memory");
        }
        ensure!(failed.is_empty(), "the self-test failed over {failed}");
        Ok(())
    }
}

/// Starts instances that have one transport and no fallback, so that a failed test of the copy
/// kernel or of a mapping is an error.
struct Rig<'a> {
    launcher: &'a Launcher,
    config: Config,
    memory: Memory,
}

impl<'a> Rig<'a> {
    fn new(launcher: &'a Launcher, config: &Config, transport: &str, memory: Memory) -> Self {
        let mut config = config.clone();
        (config.engine.transports, config.engine.allow_fallback) = (vec![transport.into()], false);
        Self { launcher, config, memory }
    }

    fn start(&self, side: &str, device: u32, is_virtual: bool) -> anyhow::Result<Instance> {
        let model = Model::load("qwen2.5-7b", Some(KvDtype::Fp8))?;
        let pools = Pools::fitting(Deployment::new(&model, Arrangement::default())?, TOKENS, 1);
        let pools = Pools { memory: self.memory, first_device: device, is_virtual, ..pools };
        Instance::start(self.launcher, side, &self.config, pools)
    }

    fn hand_over(&self) -> anyhow::Result<String> {
        verify(&mut self.start("prefill", 0, false)?, &mut self.start("decode", 1, false)?, 1)
    }

    /// Also shows that decode's context survives the death of a process that it has mapped.
    fn hand_over_and_kill(&self, is_virtual: bool) -> anyhow::Result<String> {
        let prefill = || self.start("prefill", 0, is_virtual);
        let (mut first, mut decode) = (prefill()?, self.start("decode", 1, is_virtual)?);
        verify(&mut first, &mut decode, 1)?;
        first.kill();
        verify(&mut prefill()?, &mut decode, 2).context("after prefill was killed and restarted")
    }
}

fn verify(prefill: &mut Instance, decode: &mut Instance, seed: u64) -> anyhow::Result<String> {
    let handoff = checked_handoff(prefill, decode, Prompt { seed, tokens: TOKENS })?;
    let path = handoff.ranks.into_iter().find_map(|rank| rank.path);
    Ok(format!("every byte verified{}", path.map(|path| format!(" ({path})")).unwrap_or_default()))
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
