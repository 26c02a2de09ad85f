//! A handshake with a running instance.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::Serialize;

use crate::cli::output::{Report, escaped, printable, table};
use crate::layout::Layout;
use crate::model::{Arrangement, Deployment, Model};
use crate::plan::Plan;
use crate::{Config, Error, ErrorKind, Inspection, RankReport, Role};

#[derive(Serialize)]
pub struct Peer {
    address: String,
    ranks: Vec<Rank>,
    /// The first thing that would make a pull fail.
    error: Option<Error>,
}

#[derive(Serialize)]
struct Rank {
    address: SocketAddr,
    /// The weights that its cache belongs to.
    model: Option<String>,
    transport: Option<String>,
    /// Why there is no transport.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl Peer {
    /// Meets the instance as a consumer with `config` and a host cache of `model` would.
    pub fn meet(config: &Config, address: String, model: Option<&Model>) -> Self {
        match inspect(config, &address, model) {
            Err(error) => Self { address, ranks: Vec::new(), error: Some(error) },
            Ok((Inspection { ranks, .. }, ours)) => Self {
                address,
                error: check(&ranks, model.map(|_| &ours)).err(),
                ranks: ranks.into_iter().map(Rank::from).collect(),
            },
        }
    }

    pub fn verdict(&self) -> Result<(), Error> {
        let Some(error) = &self.error else { return Ok(()) };
        Err(Error::new(error.kind(), escaped(error)))
    }
}

fn inspect(
    config: &Config,
    address: &str,
    model: Option<&Model>,
) -> Result<(Inspection, Layout), Error> {
    // Transports connect from registered memory, so any cache is better than none.
    let model = model.cloned().map_or_else(|| Model::load("qwen3-0.6b", None), Ok)?;
    let deployment = Deployment::new(&model, Arrangement::default())?;
    let cache = deployment.allocate(0, deployment.pool_for(1))?;
    let layout = Layout::clone(cache.layout());
    let engine = config.start(Role::Solo)?;
    engine.register(cache)?;
    Ok((engine.inspect(address)?, layout))
}

fn check(ranks: &[RankReport], ours: Option<&Layout>) -> Result<(), Error> {
    let not_ready = |cause| Error::new(ErrorKind::PeerLost, cause);
    if ranks.is_empty() {
        return Err(not_ready("the scheduler answers, but some of its ranks have not joined it"));
    }
    let layouts: Option<Vec<_>> = ranks.iter().map(|rank| rank.layout.clone()).collect();
    let layouts = layouts.ok_or_else(|| not_ready("a rank has not registered its cache"))?;
    ours.map(|ours| Plan::new(ours, 0, 1, &layouts)).transpose()?;
    ranks.iter().try_for_each(|rank| rank.transport.clone().map(drop))
}

impl From<RankReport> for Rank {
    fn from(rank: RankReport) -> Self {
        Self {
            address: rank.address,
            model: rank.layout.map(|layout| layout.model),
            reason: rank.transport.as_ref().err().map(Error::to_string),
            transport: rank.transport.ok(),
        }
    }
}

impl Report for Peer {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nPeer {}", self.address)?;
        let rows = self.ranks.iter().enumerate().map(|(index, rank)| {
            let transport = match (&rank.transport, &rank.reason) {
                (Some(transport), _) => format!("would be read over {}", printable(transport)),
                (None, reason) => escaped(reason.as_deref().unwrap_or_default()),
            };
            let model = printable(rank.model.as_deref().unwrap_or("no cache"));
            [format!("rank {index}"), rank.address.to_string(), model, transport]
        });
        table(out, rows)?;
        writeln!(out, "  A pull would {}.", if self.error.is_some() { "fail" } else { "work" })
    }
}
