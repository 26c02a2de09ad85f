//! A handshake with a running instance.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::Serialize;

use crate::cli::output::{Report, escaped, printable, table};
use crate::cli::status::{describe_rails, summary};
use crate::layout::Layout;
use crate::memory::Cache;
use crate::model::{Arrangement, Deployment, Model};
use crate::plan::Plan;
use crate::telemetry::RailStatus;
use crate::{Config, Error, ErrorKind, Fingerprint, Inspection, RankReport, Role};

#[derive(Serialize)]
pub struct Peer {
    address: String,
    fingerprint: Option<Fingerprint>,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rails: Vec<RailStatus>,
}

/// The cache that would pull from the peer.
pub enum Reader {
    Any,
    /// As this command lays it out.
    Model(Model),
    /// That of the instance at this address.
    Instance(String),
}

impl Peer {
    /// Meets the instance as a consumer with `config` and a cache in host memory would.
    pub fn meet(config: &Config, address: String, reader: &Reader) -> Self {
        let mut peer = Self { address, fingerprint: None, ranks: Vec::new(), error: None };
        peer.error = peer.examine(config, reader).err();
        peer
    }

    pub fn verdict(&self) -> Result<(), Error> {
        let Some(error) = &self.error else { return Ok(()) };
        Err(Error::new(error.kind(), escaped(error)))
    }

    fn examine(&mut self, config: &Config, reader: &Reader) -> Result<(), Error> {
        // Transports connect from registered memory, so there has to be some cache.
        let engine = config.start(Role::Solo)?;
        engine.register(smallest_cache(&Model::load("qwen3-0.6b", None)?)?)?;
        let Inspection { status, ranks, .. } = engine.inspect(&self.address)?;
        self.fingerprint = status.fingerprint;
        self.ranks = ranks.iter().cloned().map(Rank::from).collect();

        let offered = layouts(&self.address, &ranks)?;
        let wanted = match reader {
            Reader::Any => Vec::new(),
            Reader::Model(model) => vec![Layout::clone(smallest_cache(model)?.layout())],
            Reader::Instance(address) => {
                let Inspection { status, ranks, .. } = engine.inspect(address)?;
                let mut wanted = layouts(address, &ranks)?;
                if !self.names_count_for(status.fingerprint.as_ref())? {
                    wanted.iter_mut().for_each(|it| it.model.clone_from(&offered[0].model));
                }
                wanted
            }
        };
        for (layout, rank) in wanted.iter().zip(0..) {
            Plan::new(layout, rank, wanted.len() as u32, &offered)?;
        }
        ranks.into_iter().try_for_each(|rank| rank.transport.map(drop))
    }

    fn names_count_for(&self, reader: Option<&Fingerprint>) -> Result<bool, Error> {
        let Some((ours, theirs)) = reader.zip(self.fingerprint.as_ref()) else { return Ok(true) };
        if let Some(what) = ours.differences(theirs) {
            let message = format!("{} computes other KV than decode: {what}", self.address);
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        Ok(ours.insists_on_name() || theirs.insists_on_name())
    }
}

fn smallest_cache(model: &Model) -> Result<Cache, Error> {
    let deployment = Deployment::new(model, Arrangement::default())?;
    deployment.allocate(0, deployment.pool_for(1))
}

fn layouts(address: &str, ranks: &[RankReport]) -> Result<Vec<Layout>, Error> {
    let not_ready = |cause| Error::new(ErrorKind::PeerLost, format!("{address} {cause}"));
    if ranks.is_empty() {
        return Err(not_ready("answers, but some of its ranks have not joined it"));
    }
    let layouts: Option<_> = ranks.iter().map(|rank| rank.layout.clone()).collect();
    layouts.ok_or_else(|| not_ready("has a rank that has not registered its cache"))
}

impl From<RankReport> for Rank {
    fn from(rank: RankReport) -> Self {
        Self {
            address: rank.address,
            model: rank.layout.map(|layout| layout.model),
            reason: rank.transport.as_ref().err().map(Error::to_string),
            transport: rank.transport.ok(),
            rails: rank.rails,
        }
    }
}

impl Report for Peer {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nPeer {}", self.address)?;
        self.fingerprint.iter().try_for_each(|it| writeln!(out, "  {}", summary(it)))?;
        let rows = self.ranks.iter().enumerate().map(|(index, rank)| {
            let transport = match (&rank.transport, &rank.reason) {
                (Some(transport), _) => format!("would be read over {}", printable(transport)),
                (None, reason) => escaped(reason.as_deref().unwrap_or_default()),
            };
            let model = printable(rank.model.as_deref().unwrap_or("no cache"));
            [format!("rank {index}"), rank.address.to_string(), model, transport]
        });
        table(out, rows)?;
        self.ranks.iter().try_for_each(|rank| describe_rails(&rank.rails, out))?;
        writeln!(out, "  A pull would {}.", if self.error.is_some() { "fail" } else { "work" })
    }
}
