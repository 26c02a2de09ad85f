//! Where the engines of a vLLM server listen, and where its ranks find their scheduler.

use std::env;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Server;
use crate::connectors::{Bidirectional, ConnectorConfig, TransferRole};
use crate::settings::host_port::HostPort;
use crate::{Config, Error};

const HOST_VARIABLE: &str = "VLLM_NIXL_SIDE_CHANNEL_HOST";
const PORT_VARIABLE: &str = "VLLM_NIXL_SIDE_CHANNEL_PORT";
const DEFAULT_PORT: u16 = 5600;

/// An instance's addresses, as one of its processes reads them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Addresses {
    listen: String,
    advertise: Option<String>,
    scheduler: Option<String>,
    metrics_listen: Option<String>,
}

impl Addresses {
    pub fn of(config: &Config) -> Self {
        Self {
            listen: config.engine.listen.clone(),
            advertise: config.engine.advertise.clone(),
            scheduler: config.engine.scheduler.clone(),
            metrics_listen: config.metrics_listen.clone(),
        }
    }
}

/// What rank 0, which vLLM starts beside the scheduler, tells the other ranks.
#[derive(Debug, Deserialize)]
pub(super) struct Head {
    /// The address by which vLLM knows its host.
    node: String,
    addresses: Addresses,
}

/// Nobody dials a consumer, unless it keeps its KV for the next turn.
fn is_dialled(config: &Config) -> bool {
    fn turns_it_on(connector: &ConnectorConfig) -> bool {
        let stated = Bidirectional::default().with_taken(&mut connector.options.clone());
        stated.is_ok_and(|it| it.enabled) || connector.connectors.iter().any(turns_it_on)
    }
    let may_offer = config.role != TransferRole::Consumer
        || config.bidirectional.enabled
        || config.connectors.iter().any(turns_it_on);
    may_offer && has_transfer(&config.connectors)
}

fn has_transfer(connectors: &[ConnectorConfig]) -> bool {
    let is_one = |it: &ConnectorConfig| !it.is_kind("offload") && has_transfer(&it.connectors);
    connectors.is_empty() || connectors.iter().any(is_one)
}

/// A store with a disk or peers gives its ranks orders, and so must reach them.
fn has_tiers(connectors: &[ConnectorConfig]) -> bool {
    connectors.iter().any(|connector| {
        let option = |key| connector.options.get(key).filter(|_| connector.is_kind("offload"));
        option("disk").is_some_and(Value::is_object)
            || option("peers").and_then(Value::as_array).is_some_and(|peers| !peers.is_empty())
            || has_tiers(&connector.connectors)
    })
}

/// `listen` for a config that states none.
pub(super) fn default_listen(config: &Config, server: &Server) -> Result<String, Error> {
    let host = server.side_channel_host.clone().or_else(|| env::var(HOST_VARIABLE).ok());
    let wrong = |text| Error::config(format!("{PORT_VARIABLE} is {text:?}; it must be a port"));
    let stated = env::var(PORT_VARIABLE).ok().map(|it| it.trim().parse().map_err(|_| wrong(it)));
    let ports = crate::settings::ports(&config.engine);
    // Ray Serve sets the variable to any free port, which `ports` overrules.
    let stated = stated.transpose()?.filter(|port| ports.iter().all(|it| it.contains(port)));
    let is_forwarded =
        config.engine.advertise.iter().any(|it| HostPort::parse("advertise", it).is_some());
    let port = match stated {
        // Offload alone must not take the port of another connector or server.
        _ if !has_transfer(&config.connectors) && !is_forwarded => 0,
        Some(port) => port,
        None if !is_dialled(config) && !is_forwarded => 0,
        None => ports.map_or(DEFAULT_PORT, |ports| *ports.start()),
    };
    Ok(HostPort::new(host.as_deref().unwrap_or("127.0.0.1"), port).to_string())
}

/// Each data-parallel engine is an instance of its own, on the ports after the one before it.
pub(super) fn offset(config: &mut Config, server: &Server) -> Result<(), Error> {
    let is_dialled = is_dialled(config);
    let (engine, index) = (&mut config.engine, u64::from(server.data_parallel_index));
    // These stay where they are on a host that has one engine, as scrapers and firewalls expect.
    let on_host = u64::from(server.data_parallel_index_on_host);
    for (key, address) in
        [("listen", Some(&engine.listen)), ("scheduler", engine.scheduler.as_ref())]
    {
        let Some(address) = address else { continue };
        if HostPort::of(key, address)?.port == 0 && is_dialled {
            let advice = "needs a port other than 0, for the ranks to find it";
            return Err(Error::config(format!("`{key}` {advice}")));
        }
    }
    let addresses = [
        ("listen", Some(&mut engine.listen), index),
        ("scheduler", engine.scheduler.as_mut(), index),
        ("advertise", engine.advertise.as_mut(), index),
        ("metrics_listen", config.metrics_listen.as_mut(), on_host * (u64::from(server.ranks) + 1)),
    ];
    for (key, address, by) in addresses {
        address.map_or(Ok(()), |address| raise_port(key, address, by))?;
    }
    offset_within(&mut config.connectors, on_host)
}

fn offset_within(connectors: &mut [ConnectorConfig], index: u64) -> Result<(), Error> {
    for connector in connectors {
        for key in ["listen", "scheduler", "advertise"] {
            if let Some(Value::String(address)) = connector.options.get_mut(key) {
                raise_port(key, address, index)?;
            }
        }
        offset_within(&mut connector.connectors, index)?;
    }
    Ok(())
}

/// Leaves alone an address that has no port, or asks for a free one.
fn raise_port(key: &str, address: &mut String, by: u64) -> Result<(), Error> {
    let Some(stated) = HostPort::parse(key, address).filter(|it| it.port != 0) else {
        return Ok(());
    };
    let raised = stated.raised(by).ok_or_else(|| {
        Error::config(format!("`{key}` is {address:?}; this data-parallel engine would add {by}"))
    })?;
    *address = raised.to_string();
    Ok(())
}

/// Points a rank at its scheduler, and moves it off the scheduler's addresses if it is elsewhere.
pub(super) fn follow(config: &mut Config, head: &Head) -> Result<(), Error> {
    let front = HostPort::of("listen", &head.addresses.listen)?;
    let (node, bound) = (resolve(&head.node)?, resolve(&front.host)?);
    let host = if bound.is_unspecified() || bound.is_loopback() { node } else { bound };
    let is_elsewhere = !is_own(host);
    if config.engine.scheduler.is_none() {
        if is_elsewhere && bound.is_loopback() {
            return stay_apart(config, &front, node);
        }
        let dialled = if bound.is_unspecified() { node } else { bound };
        config.engine.scheduler = Some(SocketAddr::new(dialled, front.port).to_string());
        keep_own_schedulers(&mut config.connectors);
    }
    if is_elsewhere { move_to(own_address_towards(host)?, config, &head.addresses) } else { Ok(()) }
}

/// Puts `own` in place of each host that stands for the scheduler's, and keeps those that the
/// rank's own environment gave.
fn move_to(own: IpAddr, config: &mut Config, schedulers: &Addresses) -> Result<(), Error> {
    let engine = &mut config.engine;
    let HostPort { host, port } = HostPort::of("listen", &engine.listen)?;
    let host = resolve(&host)?;
    if host.is_loopback() || !is_own(host) {
        engine.listen = SocketAddr::new(own, port).to_string();
    }
    if engine.advertise.is_some() && engine.advertise == schedulers.advertise {
        engine.advertise = Some(own.to_string());
    }
    if let Some(address) = &mut config.metrics_listen {
        let HostPort { host, port } = HostPort::of("metrics_listen", address)?;
        if !is_own(resolve(&host)?) {
            *address = SocketAddr::new(own, port).to_string();
        }
    }
    Ok(())
}

fn is_own(host: IpAddr) -> bool {
    UdpSocket::bind((host, 0)).is_ok()
}

/// A rank that cannot reach its scheduler can still pull.
fn stay_apart(config: &Config, front: &HostPort, node: IpAddr) -> Result<(), Error> {
    let cause = format!(
        "the scheduler listens on {front} of {node}, which a rank on another host cannot reach; \
         set `listen` or {HOST_VARIABLE} there to an address that it can"
    );
    match config.role {
        TransferRole::Producer => return Err(Error::config(cause)),
        _ if has_tiers(&config.connectors) => {
            return Err(Error::config(format!("offload can use no disk or peer: {cause}")));
        }
        _ if is_dialled(config) => tracing::warn!("this instance can only pull: {cause}"),
        _ => {}
    }
    Ok(())
}

/// A connector with a `listen` of its own must not inherit the instance's scheduler.
fn keep_own_schedulers(connectors: &mut [ConnectorConfig]) {
    for connector in connectors {
        if connector.options.contains_key("listen") {
            connector.options.entry("scheduler").or_insert(Value::Null);
        } else {
            keep_own_schedulers(&mut connector.connectors);
        }
    }
}

/// This host's address on the route to `peer`. Connecting a datagram socket sends nothing.
fn own_address_towards(peer: IpAddr) -> Result<IpAddr, Error> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
    let own = socket.and_then(|it| it.connect((peer, DEFAULT_PORT)).and_then(|()| it.local_addr()));
    own.map(|address| address.ip()).map_err(|cause| {
        Error::config(format!("this rank has no route to its scheduler's host, {peer}: {cause}"))
    })
}

/// Prefers IPv4, as an engine does.
fn resolve(host: &str) -> Result<IpAddr, Error> {
    let found =
        (host, 0).to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found
        .map(|it| it.ip())
        .ok_or_else(|| Error::config(format!("the host {host:?} has no address")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `listen`, `advertise`, `scheduler` and `metrics_listen`, with `-` for one that is unset.
    fn addresses(role: &str, options: Value, server: Value) -> Result<String, Error> {
        let entry = json!({"kv_connector": "KvFerryConnector", "kv_role": role,
                           "kv_connector_extra_config": options});
        let Config { engine, metrics_listen, .. } =
            Config::for_vllm(&entry, &serde_json::from_value(server).unwrap())?.config;
        let all = [Some(engine.listen), engine.advertise, engine.scheduler, metrics_listen];
        Ok(all.map(|address| address.unwrap_or("-".into())).join(" "))
    }

    #[test]
    fn a_data_parallel_engine_raises_every_port_that_is_stated() {
        let third =
            || json!({"data_parallel_index": 2, "data_parallel_index_on_host": 1, "ranks": 4});
        let offload = json!({"kind": "offload", "size": "1GiB"});
        for (role, options, expected) in [
            ("kv_both", json!({}), "127.0.0.1:5602 - - -"),
            ("kv_consumer", json!({"metrics_listen": "a:9400"}), "127.0.0.1:0 - - a:9405"),
            ("kv_consumer", json!({"bidirectional_kv_xfer": true}), "127.0.0.1:5602 - - -"),
            (
                "kv_consumer",
                json!({"connectors": [{"kind": "transfer", "bidirectional_kv_xfer": 1}]}),
                "127.0.0.1:5602 - - -",
            ),
            ("kv_both", json!({"connectors": [offload]}), "127.0.0.1:0 - - -"),
            ("kv_both", json!({"connectors": [offload], "listen": "a:70"}), "a:72 - - -"),
            ("kv_both", json!({"ports": [70, 90]}), "127.0.0.1:72 - - -"),
            ("kv_consumer", json!({"ports": [70, 90]}), "127.0.0.1:0 - - -"),
            (
                "kv_consumer",
                json!({"ports": [70, 90], "advertise": "a:10"}),
                "127.0.0.1:72 a:12 - -",
            ),
            ("kv_both", json!({"listen": "a:70", "scheduler": "b:80"}), "a:72 - b:82 -"),
            (
                "kv_both",
                json!({"listen": "::1:70", "advertise": "fd00::5"}),
                "[::1]:72 fd00::5 - -",
            ),
            ("kv_both", json!({"advertise": "[fd00::5]:90"}), "127.0.0.1:5602 [fd00::5]:92 - -"),
        ] {
            assert_eq!(addresses(role, options, third()).unwrap(), expected);
        }
        let error = addresses("kv_both", json!({"listen": "a:65534"}), third()).unwrap_err();
        assert!(error.to_string().ends_with("would add 2"), "{error}");
    }
}
