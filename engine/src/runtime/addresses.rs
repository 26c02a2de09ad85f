//! Where an engine listens, what it tells its peers, and where a rank finds its scheduler.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::config::EngineConfig;
use crate::error::Error;
use crate::link::network::{Listener, Network};
use crate::link::trust::Trust;
use crate::process;
use crate::transport::Ports;
use crate::types::Role;

pub(crate) struct Addresses {
    /// With port 0, one of `ports` is taken.
    pub listen: SocketAddr,
    pub ports: Ports,
    advertise: IpAddr,
    /// What a forwarder adds to every port, if there is one.
    shift: Option<u16>,
    pub scheduler: Option<SocketAddr>,
}

impl Addresses {
    pub fn new(config: &EngineConfig, role: Role, trust: &Trust) -> Result<Self, Error> {
        let mut listen = resolve("`listen`", &config.listen)?;
        trust.permit("listening on", listen)?;
        let advertised = config.advertise.as_deref().map(resolve_advertise).transpose()?;
        let (advertise, forwarded_port) = advertised.unwrap_or((listen.ip(), None));
        if advertise.is_unspecified() {
            let message = format!("peers cannot dial {advertise}; set `advertise` to this host");
            return Err(Error::config(message));
        }
        if forwarded_port.is_some() && listen.port() == 0 {
            return Err(Error::config("`advertise` has a port, so `listen` needs a fixed one"));
        }
        let front = SocketAddr::new(advertise, forwarded_port.unwrap_or(listen.port()));
        let ports = Ports::new(config.ports, listen.port(), front.port()).map_err(Error::config)?;
        let shift = forwarded_port.map(|port| port.wrapping_sub(listen.port()));

        let mut scheduler = None;
        if let Role::Rank { .. } = role {
            let named = config.scheduler.as_deref().map(|it| resolve("`scheduler`", it));
            let mut address = named.transpose()?.unwrap_or(front);
            // A forwarder seldom serves those who are behind it.
            if forwarded_port.is_some() && address == front {
                address = from_this_host(listen);
            }
            trust.permit("dialling", address)?;
            scheduler = (address.port() != 0).then_some(address);
            listen.set_port(0);
        }
        Ok(Self { listen, ports, advertise, shift, scheduler })
    }

    /// Where the instance's own processes reach a listener that peers know as `advertised`.
    pub fn inner(&self, advertised: SocketAddr) -> SocketAddr {
        let behind =
            |shift| SocketAddr::new(self.listen.ip(), advertised.port().wrapping_sub(shift));
        self.shift.map_or(advertised, |shift| from_this_host(behind(shift)))
    }

    /// Returns the address at which peers reach the listener.
    pub fn open(&self, network: &dyn Network) -> Result<(Box<dyn Listener>, SocketAddr), Error> {
        let on = |port| {
            let mut address = self.listen;
            address.set_port(port);
            network.listen(address)
        };
        let (opened, place) = match self.listen.port() {
            0 => (self.ports.take(on), self.listen.ip().to_string()),
            port => (on(port), self.listen.to_string()),
        };
        let (listener, bound) = opened.map_err(|error| {
            Error::config(format!("cannot listen on {place}: {}", process::explain(&error)))
        })?;
        Ok((listener, SocketAddr::new(self.advertise, self.ports.advertised(bound.port()))))
    }
}

fn from_this_host(mut listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listen.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listen.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    listen
}

fn resolve_advertise(text: &str) -> Result<(IpAddr, Option<u16>), Error> {
    let wrong = |why: &dyn std::fmt::Display| {
        Error::config(format!("`advertise` is {text:?}, not a host or HOST:PORT: {why}"))
    };
    // Without brackets, an IPv6 address's last group is no port.
    let ends_the_host = |(host, _): &(&str, &str)| host.ends_with(']') || !host.contains(':');
    let (host, port) = match text.trim().rsplit_once(':').filter(ends_the_host) {
        Some((host, port)) => {
            let port = port.parse().ok().filter(|port| *port != 0);
            (host, Some(port.ok_or_else(|| wrong(&"ports lie between 1 and 65535"))?))
        }
        None => (text.trim(), None),
    };
    let address = lookup((host.trim_matches(['[', ']']), 0)).map_err(|why| wrong(&why))?;
    Ok((address.ip(), port))
}

pub(crate) fn resolve(what: &str, address: &str) -> Result<SocketAddr, Error> {
    lookup(address.trim()).map_err(|why| {
        Error::config(format!(
            "{what} is {address:?}, not a HOST:PORT such as 127.0.0.1:5600: {why}"
        ))
    })
}

/// Prefers IPv4, so that every process takes `localhost` for the same address.
fn lookup(address: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    let found = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    found.ok_or_else(|| io::Error::other("the name has no address"))
}
