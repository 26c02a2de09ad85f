//! What a benchmark moves.

use serde::Serialize;

use crate::Error;
use crate::cli::handoff::Pools;
use crate::model::{Arrangement, AxisOrder, Deployment, HandoffArgs, KvDtype, Model};

/// A fixed request and pool, the same ones that other transfer engines are measured on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    /// Qwen2.5-7B in fp8, 2,048 tokens: 3,584 pieces of 16 KiB
    Chat,
    /// The same, 64 tokens: 112 pieces of 16 KiB
    Short,
    /// As chat, one rank of TP1 -> TP2, head-major: 3,584 pieces of 8 KiB
    Split,
    /// As chat, one rank of TP1 -> TP4, token-major: 57,344 pieces of 256 B
    Shreds,
    /// Llama-3.1-8B in bf16, 8,192 tokens: 16,384 pieces of 64 KiB
    Long,
}

/// A request, and the two instances that it moves between.
pub struct Scenario {
    pub workload: Option<Workload>,
    pub tokens: u32,
    pub prefill: Pools,
    pub decode: Pools,
}

/// How every measurement begins.
#[derive(Serialize)]
pub struct Heading {
    #[serde(skip)]
    pub title: String,
    workload: Option<Workload>,
    model: String,
    tokens: u32,
}

impl Workload {
    /// The request's tokens, the blocks in a pool, and prefill's and decode's deployments.
    pub fn shape(self) -> Result<(u32, u32, [Deployment; 2]), Error> {
        let qwen = ("qwen2.5-7b", KvDtype::Fp8, 2048);
        let ((preset, dtype, blocks), tokens, decode_tp, order) = match self {
            Workload::Chat => (qwen, 2048, 1, AxisOrder::Lbhn),
            Workload::Short => (qwen, 64, 1, AxisOrder::Lbhn),
            Workload::Split => (qwen, 2048, 2, AxisOrder::Lbhn),
            Workload::Shreds => (qwen, 2048, 4, AxisOrder::Lbnh),
            Workload::Long => (("llama-3.1-8b", KvDtype::Bf16, 1024), 8192, 1, AxisOrder::Lbhn),
        };
        let model = Model::load(preset, Some(dtype))?;
        let deployment = |tp| Deployment::new(&model, Arrangement::tp(tp).order(order));
        Ok((tokens, blocks, [deployment(1)?, deployment(decode_tp)?]))
    }
}

impl Scenario {
    pub fn of_workload(workload: Workload) -> Result<Self, Error> {
        let (tokens, blocks, sides) = workload.shape()?;
        let [prefill, decode] =
            sides.map(|side| Pools { ranks: 1, blocks, ..Pools::fitting(side, tokens, 1) });
        Ok(Self { workload: Some(workload), tokens, prefill, decode })
    }

    /// Every rank runs, with a pool of twice the request so that its blocks are scattered.
    pub fn of_model(model: &Model, flags: &HandoffArgs) -> Result<Self, Error> {
        let (tokens, (prefill, decode)) = (flags.tokens(), flags.deployments(model)?);
        let [prefill, decode] = [prefill, decode].map(|side| Pools::fitting(side, tokens, 2));
        Ok(Self { workload: None, tokens, prefill, decode })
    }

    pub fn set_pool_blocks(&mut self, blocks: u32) -> Result<(), Error> {
        for pools in [&mut self.prefill, &mut self.decode] {
            let least = pools.deployment.pool_for(self.tokens);
            if blocks < least {
                return Err(Error::config(format!(
                    "--pool-blocks is {blocks}, and a request of {} tokens needs {least}",
                    self.tokens
                )));
            }
            pools.blocks = blocks;
        }
        Ok(())
    }

    pub fn heading(&self) -> Heading {
        let (title, model) = (self.title(), self.decode.deployment.model().to_string());
        Heading { title, workload: self.workload, model, tokens: self.tokens }
    }

    /// Names what both ends of a run between hosts must agree on.
    pub fn title(&self) -> String {
        let request = format!("{}, {} tokens", self.prefill.deployment.model(), self.tokens);
        match self.workload.as_ref().and_then(clap::ValueEnum::to_possible_value) {
            Some(workload) => format!("{}: {request}", workload.get_name()),
            None => request,
        }
    }
}
