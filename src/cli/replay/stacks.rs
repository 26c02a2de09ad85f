//! The connectors of each instance of a replay.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::cli::options::{EngineArgs, beside, each_store};
use crate::config::ByteSize;
use crate::connectors::{ConnectorConfig, ConnectorRegistry, TransferRole};
use crate::{Config, Error, transports};

#[derive(Debug, clap::Args)]
pub struct StackArgs {
    /// The size of decode's prefix cache, or with --instances of each prefill's, such as 4GiB
    /// [default: none, or the config's stack]
    #[arg(long, value_name = "SIZE")]
    offload: Option<ByteSize>,
    /// Give that cache a disk tier in this folder. Its files stay, and a later run finds them
    #[arg(long, value_name = "DIR", requires = "offload")]
    disk: Option<PathBuf>,
    /// The most that one store's folder may take
    #[arg(long, value_name = "SIZE", requires = "disk", default_value = "64GiB")]
    disk_size: ByteSize,
    /// Run this many prefill instances, taken in turn. They have the caches, and decode has none
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=64))]
    instances: Option<u16>,
    /// How the instances come by each other's blocks
    #[arg(long, value_name = "HOW", requires = "instances", ignore_case = true)]
    #[arg(default_value = "peers")]
    share: Sharing,
    /// Let a cache finish its saves before it gets the next request, however slow the drive is
    #[arg(long)]
    wait_for_saves: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Sharing {
    /// They are each other's peers, and each has a folder of its own
    Peers,
    /// They use one folder
    Disk,
    /// They do not
    Nothing,
}

pub struct Stacks {
    pub decode: Config,
    prefill: Vec<ConnectorConfig>,
    /// None, if decode takes no tickets.
    pub prefill_instances: usize,
    pub prefill_has_stores: bool,
    sharing: Sharing,
    /// The names of the offload connectors.
    pub stores: Vec<String>,
    pub has_tiers: bool,
    pub waits_for_saves: bool,
}

impl StackArgs {
    pub fn offload_bytes(&self) -> u64 {
        self.offload.unwrap_or_default().0
    }

    pub fn instances(&self) -> u16 {
        self.instances.unwrap_or(1)
    }

    pub fn load(&self) -> Result<Stacks, Error> {
        let loaded = self.engine.load()?;
        let mut decode = beside(&loaded);
        (decode.role, decode.metrics_listen) = (TransferRole::Consumer, loaded.metrics_listen);
        if self.offload.is_some() && !decode.connectors.is_empty() {
            return Err(Error::config("the config lists its connectors; leave --offload out"));
        } else if let Some(store) = self.store()? {
            decode.connectors = vec![store, ConnectorConfig::new("transfer")];
        }
        let registry = ConnectorRegistry::new(transports());
        let (_, members) = registry.build_with_members(&decode.stack())?;
        if self.share == Sharing::Disk && members.disks.is_empty() {
            return Err(Error::config("--share disk needs a disk; add --disk"));
        }
        let (mut prefill, transfers) = (Vec::new(), !members.transfers.is_empty());
        if self.instances.is_some() {
            prefill = std::mem::take(&mut decode.connectors);
            prefill.extend((!transfers).then(|| ConnectorConfig::new("transfer")));
        }
        Ok(Stacks {
            decode,
            prefill,
            prefill_instances: self.instances.unwrap_or(transfers.into()).into(),
            prefill_has_stores: self.instances.is_some(),
            sharing: self.share,
            has_tiers: self.instances.is_some() || members.has_peers || !members.disks.is_empty(),
            stores: members.stores.into_iter().map(|(name, _)| name).collect(),
            waits_for_saves: self.wait_for_saves,
        })
    }

    fn store(&self) -> Result<Option<ConnectorConfig>, Error> {
        let store = ConnectorConfig::new("offload").option("size", self.offload_bytes());
        match (self.offload_bytes(), self.disk.as_deref().map(Path::to_str)) {
            (0, None) => Ok(None),
            (_, None) => Ok(Some(store)),
            (_, Some(None)) => Err(Error::config("--disk must be a path in UTF-8")),
            (_, Some(path)) => {
                Ok(Some(store.option("disk", json!({ "path": path, "size": self.disk_size }))))
            }
        }
    }
}

impl Stacks {
    pub fn has_peers(&self) -> bool {
        self.sharing == Sharing::Peers && self.prefill_instances > 1 && !self.stores.is_empty()
    }

    /// The stack of one prefill instance. Each of them has one of `peers`, or there are none.
    pub fn of_prefill(&self, index: usize, peers: &[SocketAddr]) -> Vec<ConnectorConfig> {
        let others = peers.iter().filter(|peer| **peer != peers[index]);
        let mut stack = self.prefill.clone();
        each_store(&mut stack, &mut |options| {
            let path = options.get_mut("disk").and_then(|disk| disk.get_mut("path"));
            if let Some(Value::String(path)) = path.filter(|_| self.sharing != Sharing::Disk) {
                *path += &format!("/instance-{index}");
            }
            let listed = options.get("peers").and_then(Value::as_array).into_iter().flatten();
            let all = listed.cloned().chain(others.clone().map(|peer| json!(peer))).collect();
            options.insert("peers".into(), all);
        });
        stack
    }
}
