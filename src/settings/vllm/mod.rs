//! A `--kv-transfer-config` as a vLLM server runs it. The adapter and `kvferry doctor` both read it
//! here, so that their verdicts cannot differ.

mod addresses;
mod entries;
mod options;

use std::env;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::addresses::{Addresses, Head};
use self::entries::{KIND, OPTIONS, entries, is_kvferry, take_options};
use self::options::Options;
use super::{Config, normalise};
use crate::connectors::{Connector, ConnectorRegistry};
use crate::{EngineConfig, Error, transports};

/// The transports that map a GPU's cache into a peer on the same node.
const MAPPING_TRANSPORTS: [&str; 2] = ["cuda_ipc", "ucx"];

/// What a server knows beyond its transfer config.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    on_gpu: bool,
    /// vLLM's own allocator holds the cache, so PyTorch's settings do not matter.
    stable_pool: bool,
    data_parallel_index: u32,
    data_parallel_index_on_host: u32,
    ranks: u32,
    /// In place of `VLLM_NIXL_SIDE_CHANNEL_HOST`, which Ray keeps from ranks.
    side_channel_host: Option<String>,
    /// Given to each rank of an instance that may span hosts.
    head: Option<Head>,
}

impl Server {
    /// A server with no flag that matters here.
    pub(crate) fn plain(on_gpu: bool) -> Self {
        Self { on_gpu, ..Self::default() }
    }
}

/// One of kvferry's connectors in a server.
pub struct Adapter {
    /// The stack's config, with the server's addresses.
    pub config: Config,
    options: Options,
    /// The cache goes through host buffers or is elastic, so it is never pinned.
    unpinned: bool,
    on_gpu: bool,
}

/// What the adapter's Python half needs to know.
#[derive(Serialize)]
pub struct Settings {
    #[serde(flatten)]
    options: Options,
    unpinned: bool,
    is_bidirectional: bool,
    offloads: bool,
    has_disk: bool,
    has_peers: bool,
    /// The names of the flags of vLLM's `KVCacheAccess`.
    cache_access: &'static [&'static str],
    addresses: Addresses,
}

impl Adapter {
    pub(super) fn read(entry: &Value, server: &Server) -> Result<Self, Error> {
        let mut entry = entry.clone();
        entry.get_mut(OPTIONS).map(normalise).transpose()?;
        let mut options = take_options(&mut entry)?;
        let kvcached = env::var("ENABLE_KVCACHED").unwrap_or_default().to_lowercase();
        options.elastic |= kvcached == "1" || kvcached == "true";
        let buffered = match &entry["kv_buffer_device"] {
            device if device.is_null() || device == "cuda" => false,
            device if device == "cpu" => server.on_gpu,
            device => {
                let device = device.to_string();
                let message = format!("`kv_buffer_device` is {device:.80}; use cuda or cpu");
                return Err(Error::config(message));
            }
        };
        let unpinned = options.elastic || buffered;

        let stated = entry.get_mut(OPTIONS).and_then(Value::as_object_mut).map(|keys| {
            keys.retain(|key, value| key != "listen" || !value.is_null());
            (keys.contains_key("listen"), keys.contains_key("instance"))
        });
        let (has_listen, has_instance) = stated.unwrap_or_default();
        let mut config = Config::from_plain(&entry, &Options::NAMES)?;
        config.stable_pool |= unpinned || server.stable_pool;
        if !has_instance {
            // Ranks start first. By this name they join no other server that has the same address.
            config.engine.instance = entry["engine_id"].as_str().unwrap_or_default().into();
        }
        if !has_listen {
            config.engine.listen = addresses::default_listen(&config, server)?;
        }
        addresses::offset(&mut config, server)?;
        if let Some(head) = &server.head {
            addresses::follow(&mut config, head)?;
        }
        Ok(Self { config, options, unpinned, on_gpu: server.on_gpu })
    }

    /// The stack, of which nothing has started.
    ///
    /// # Errors
    /// As for [`Config::connector`], or the adapter's options do not suit the stack.
    pub fn build(&self) -> Result<(Box<dyn Connector>, Settings), Error> {
        let connector = self.config.connector()?;
        let (_, members) =
            ConnectorRegistry::new(transports()).build_with_members(&self.config.stack())?;
        if self.options.stream_layers && !members.pushes {
            return Err(Error::config("`stream_layers` needs a `transfer_mode` of push"));
        }
        let pinned = connector.pins_memory() && !self.unpinned;
        let settings = Settings {
            options: self.options.clone(),
            unpinned: self.unpinned,
            is_bidirectional: members.is_bidirectional,
            offloads: !members.stores.is_empty(),
            has_disk: !members.disks.is_empty(),
            has_peers: members.has_peers,
            cache_access: self.cache_access(pinned, members.transfers.iter().any(may_map))?,
            addresses: Addresses::of(&self.config),
        };
        Ok((connector, settings))
    }

    /// Asks for no more than the transports use, since an export can cost vLLM its allocator.
    fn cache_access(&self, pinned: bool, maps: bool) -> Result<&'static [&'static str], Error> {
        match (pinned, maps, self.options.export_fd) {
            // A cache on the host has no such descriptor, and vLLM would refuse to start.
            (true, true, true) if self.on_gpu => Ok(&["REGISTERS", "EXPORTS_FD"]),
            (true, true, _) => Ok(&["REGISTERS", "EXPORTS_FABRIC"]),
            (true, false, false) => Ok(&["REGISTERS"]),
            (false, _, false) => Ok(&["IN_PROCESS"]),
            (_, _, true) => Err(Error::config(
                "`export_fd` needs `cuda_ipc` or `ucx` in `transports`, and a cache that is \
                 neither elastic nor behind a `kv_buffer_device` of cpu",
            )),
        }
    }
}

fn may_map(engine: &EngineConfig) -> bool {
    let registry = transports();
    let mut named = engine.transports.iter().filter_map(|name| registry.get(name).ok());
    engine.transports.is_empty() || named.any(|it| MAPPING_TRANSPORTS.contains(&it.name()))
}

/// What a server would make of a whole config.
#[derive(Default)]
pub(crate) struct Reading {
    /// Empty if no server would run kvferry from it.
    pub adapters: Vec<Adapter>,
    pub warnings: Vec<String>,
}

impl Reading {
    pub(crate) fn of(document: &Value, server: &Server) -> Result<Self, Error> {
        let mut copy = document.clone();
        let (ours, others): (Vec<_>, Vec<_>) =
            entries(&mut copy).into_iter().partition(|entry| is_kvferry(entry));
        if ours.is_empty() || document["kv_role"].is_null() {
            let advice = entries::how_to_choose_kvferry();
            if ours.is_empty() && document[KIND] == "NixlConnector" {
                return Err(Error::config(format!("this is vLLM's own connector: {advice}")));
            }
            let warning = format!("vLLM would not run kvferry from this config: {advice}");
            let warnings = Vec::from_iter(document.get(KIND).map(|_| warning));
            return Ok(Self { warnings, ..Self::default() });
        }
        entries::check_as_vllm_does(document)?;
        let read = |entry: &&mut Value| {
            entries::check_as_vllm_does(entry).and_then(|()| Adapter::read(entry, server))
        };
        let unchecked = |entry: &&mut Value| {
            format!("{:.80} is not kvferry's, so it was not checked", entry[KIND].to_string())
        };
        let adapters = ours.iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self { adapters, warnings: others.iter().map(unchecked).collect() })
    }
}

/// Checks and drops the adapter's keys, for a host or a command that is given a server's config.
/// Returns the names that the config could have used.
pub(super) fn strip(config: &mut Value) -> Result<&'static [&'static str], Error> {
    let mut ours = entries(config).into_iter().filter(|entry| is_kvferry(entry));
    ours.try_fold(&[][..], |_, entry| take_options(entry).map(|_| &Options::NAMES[..]))
}
