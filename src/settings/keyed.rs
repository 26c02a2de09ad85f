//! A config's offload store, for servers whose ranks each keep a store of their own.

use std::net::IpAddr;

use serde_json::Value;

use super::host_port::HostPort;
use super::hosted::Metrics;
use super::memory;
use crate::config::{self, ByteSize};
use crate::connectors::{ConnectorConfig, ConnectorRegistry, KeyedStore};
use crate::memory::Cache;
use crate::{Config, Error, Fingerprint, Role, transports};

/// One of the processes of a server, which all read the same config.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Seat {
    /// Its number. It listens so many ports above `listen`.
    pub rank: u32,
    /// How many there are. They share `size` evenly.
    pub ranks: u32,
    /// The ranks that store the heads and layers that it needs, in this server and in each peer.
    /// By default it alone.
    pub writers: Vec<u32>,
}

impl Seat {
    /// That `rank` of `ranks`.
    pub fn new(rank: u32, ranks: u32) -> Self {
        Self { rank, ranks, writers: vec![rank] }
    }
}

impl Config {
    /// Starts the one offload connector as a [`KeyedStore`], and the Prometheus endpoint if asked for.
    /// Other connectors play no part.
    ///
    /// # Errors
    /// There is not exactly one offload connector, a setting is wrong, or an address cannot be had.
    pub fn keyed_store(
        &self,
        seat: &Seat,
        cache: Cache,
        hashing: &str,
        fingerprint: &Fingerprint,
    ) -> Result<KeyedStore, Error> {
        let (stack, size) = self.seated(seat)?;
        let (_, members) =
            ConnectorRegistry::new(transports()).build_with_members(&stack.stack())?;
        if let Some(shortage) = memory::shortage(size.0).filter(|_| seat.rank == 0) {
            tracing::warn!("{shortage}");
        }
        if let Some(listen) = self.metrics_listen.clone() {
            let role = Role::Rank { rank: seat.rank, ranks: seat.ranks };
            Metrics::beside(listen, [&self.engine]).serve(role)?;
        }
        let store = KeyedStore::start(&members.offloads[0], cache, hashing, fingerprint)?;
        Ok(if seat.writers.contains(&seat.rank) { store } else { store.into_replica() })
    }

    /// The config of that process's store alone, and the size of all the server's stores.
    fn seated(&self, Seat { rank, ranks, writers }: &Seat) -> Result<(Self, ByteSize), Error> {
        if let Some(rank) = writers.iter().chain([rank]).find(|rank| *rank >= ranks) {
            return Err(Error::config(format!("rank {rank} is not one of {ranks} ranks")));
        }
        let mut config = self.clone();
        config.connectors = offloads(&self.connectors);
        let count = config.connectors.len();
        if count != 1 {
            return Err(Error::config(format!(
                "the config has {count} connectors of the kind `offload`; a store needs one"
            )));
        }
        // As the user wrote it, so that an error shows those values.
        let (_, whole) =
            ConnectorRegistry::new(transports()).build_with_members(&config.stack())?;
        let (size, options) = (ByteSize(whole.stored_bytes()), &mut config.connectors[0].options);

        let listen = HostPort::of("listen", &self.engine.listen)?;
        let mut peers = Vec::new();
        let listed = options.get("peers").map(config::from_value::<Option<Vec<String>>>);
        for peer in listed.transpose()?.flatten().unwrap_or_default() {
            let peer = HostPort::of("peers", &peer)?;
            peers.extend(writers.iter().map(|&writer| raised("peers", &peer, writer)));
        }
        if listen.port != 0 {
            let own = HostPort::new(&reachable(&listen.host), listen.port);
            let others = writers.iter().filter(|writer| *writer != rank);
            peers.extend(others.map(|&writer| raised("listen", &own, writer)));
            config.engine.listen = raised("listen", &listen, *rank)?;
            let advertised = self.engine.advertise.as_ref();
            if let Some(forwarder) = advertised.and_then(|it| HostPort::parse("advertise", it)) {
                config.engine.advertise = Some(raised("advertise", &forwarder, *rank)?);
            }
        }
        if peers.is_empty() && whole.disks.is_empty() && !writers.contains(rank) {
            return Err(Error::config(format!(
                "rank {rank} loads what another rank stores, so it needs a `disk` or a port in `listen`"
            )));
        }
        options.insert("peers".into(), peers.into_iter().collect::<Result<Value, _>>()?);
        options.remove("cpu_bytes_to_use");
        options.insert("size".into(), (size.0 / u64::from(*ranks)).into());
        if let Some(quota) = options.get_mut("peer_quota").filter(|quota| !quota.is_null()) {
            *quota = (config::from_value::<ByteSize>(quota)?.0 / u64::from(*ranks)).into();
        }
        config.engine.scheduler = None;
        Ok((config, size))
    }
}

fn offloads(connectors: &[ConnectorConfig]) -> Vec<ConnectorConfig> {
    let within = |it: &ConnectorConfig| {
        if it.is_kind("offload") { vec![it.clone()] } else { offloads(&it.connectors) }
    };
    connectors.iter().flat_map(within).collect()
}

fn raised(key: &str, address: &HostPort, rank: u32) -> Result<String, Error> {
    let wrong =
        || Error::config(format!("`{key}` has {address}, which leaves rank {rank} no port"));
    Ok(address.raised(rank.into()).ok_or_else(wrong)?.to_string())
}

fn reachable(host: &str) -> String {
    match host.parse::<IpAddr>() {
        Ok(IpAddr::V4(any)) if any.is_unspecified() => "127.0.0.1".into(),
        Ok(IpAddr::V6(any)) if any.is_unspecified() => "::1".into(),
        _ => host.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn seated(config: &Value, rank: u32, writers: &[u32]) -> Result<Config, String> {
        let seat = Seat { rank, ranks: 4, writers: writers.into() };
        let seated = Config::from_value(config).unwrap().seated(&seat);
        seated.map(|(config, _)| config).map_err(|error| error.to_string())
    }

    #[test]
    fn a_rank_has_its_share_and_its_port_and_asks_the_ranks_that_store_its_heads() {
        let store = json!({"kind": "offload", "size": 4000, "peer_quota": 800, "peers": ["a:70"]});
        let stack = json!([{"kind": "transfer"}, {"kind": "multi", "connectors": [store]}]);
        let config = json!({"listen": "0.0.0.0:50", "advertise": "b:60", "connectors": stack});
        let Config { engine, connectors, .. } = seated(&config, 3, &[1, 3]).unwrap();
        assert_eq!((&*engine.listen, engine.advertise.as_deref()), ("0.0.0.0:53", Some("b:63")));
        let peers = ["a:71", "a:73", "127.0.0.1:51"];
        let store = json!({"kind": "offload", "size": 1000, "peer_quota": 200, "peers": peers});
        assert_eq!(json!(connectors), json!([store]));
    }

    #[test]
    fn a_store_that_could_not_work_is_refused_with_the_cause() {
        let store = json!({"kind": "offload", "size": 4000});
        let alone = json!({"connectors": [store]});
        for (config, writer, cause) in [
            (json!({}), 1, "has 0 connectors"),
            (json!({"connectors": [store, store]}), 1, "has 2 connectors"),
            (json!({"connectors": [{"kind": "offload"}]}), 1, "size"),
            (json!({"listen": "a:65535", "connectors": [store]}), 1, "leaves rank 1 no port"),
            (alone.clone(), 4, "rank 4 is not one of 4"),
            (alone, 0, "needs a `disk` or a port"),
        ] {
            let error = seated(&config, 1, &[writer]).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
