//! `kvferry demo`: a handoff between real processes, with no set-up.

use std::io::{self, Write};

use serde::Serialize;

use super::handoff::{Instance, Pools, Prompt, checked_handoff, distinct};
use super::options::{EngineArgs, beside};
use super::output::{Report, count, size, spinner, table};
use super::process::Launcher;
use super::spread::millis;
use crate::model::{Arrangement, Deployment, KvDtype, Model};

const PREFILL_TP: u32 = 2;
const DECODE_TP: u32 = 4;
const PROMPT_TOKENS: [u32; 3] = [38, 500, 2048];

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  kvferry demo\n  kvferry demo --transport tcp")]
pub(super) struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Demo {
    model: String,
    prefill_tp: u32,
    decode_tp: u32,
    processes: u64,
    requests: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    tokens: u32,
    bytes: u64,
    transport: String,
    ms: f64,
}

pub(super) fn run(args: Args, launcher: &Launcher, out: &mut dyn Write) -> anyhow::Result<()> {
    let config = beside(&args.engine.load()?);
    let model = Model::load("qwen2.5-7b", Some(KvDtype::Fp8))?;
    let working = spinner("handing over");
    let start = |side, tp| {
        let deployment = Deployment::new(&model, Arrangement::tp(tp))?;
        let [.., longest] = PROMPT_TOKENS;
        Instance::start(launcher, side, &config, Pools::fitting(deployment, longest, 2))
    };
    let (mut prefill, mut decode) = (start("prefill", PREFILL_TP)?, start("decode", DECODE_TP)?);
    let requests = PROMPT_TOKENS.into_iter().zip(1..).map(|(tokens, seed)| {
        let handoff = checked_handoff(&mut prefill, &mut decode, Prompt { seed, tokens })?;
        let transport = distinct(handoff.ranks.iter().map(|rank| &rank.transport));
        Ok(Row { tokens, bytes: handoff.bytes(), transport, ms: millis(handoff.elapsed()) })
    });
    let requests = requests.collect::<anyhow::Result<_>>()?;
    drop(working);
    let demo = Demo {
        model: model.to_string(),
        prefill_tp: PREFILL_TP,
        decode_tp: DECODE_TP,
        processes: prefill.processes() + decode.processes(),
        requests,
    };
    Ok(demo.print(args.json, out)?)
}

impl Report for Demo {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { model, prefill_tp, decode_tp, processes, requests } = self;
        writeln!(
            out,
            "{model}: prefill TP{prefill_tp} -> decode TP{decode_tp}, in {processes} processes\n"
        )?;
        let rows = requests.iter().enumerate().map(|(index, row)| {
            let note = if index == 0 { "with the handshakes" } else { "" };
            [
                count(row.tokens.into(), "token"),
                size(row.bytes),
                format!("over {}", row.transport),
                format!("{:.1} ms", row.ms),
                note.to_owned(),
            ]
        });
        table(out, rows)?;
        writeln!(out, "\nEvery byte was verified, and prefill has its blocks back.")?;
        writeln!(out, "Next: `kvferry doctor` lists transports, and `kvferry bench` times them.")
    }
}
