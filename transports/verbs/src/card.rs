//! Memory that is pinned for one port, in a protection domain of its own.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use kvferry_engine::memory::{DeviceMemory, Region};
use kvferry_engine::transport::TransportError;

use crate::options::Options;
use crate::pack::Keyed;
use crate::port::Port;
use crate::sys::{Access, Depth, Domain, Library, PeerPath, Pinned, Queues, memlock_hint};
use crate::wire::Address;

/// What every card of one transport is used with.
pub(crate) struct Setup {
    pub library: Library,
    pub options: Options,
    pub listen: IpAddr,
}

pub(crate) struct Card {
    pub setup: Arc<Setup>,
    /// Where the memory is, unless that is the host.
    pub gpu: Option<Arc<dyn DeviceMemory>>,
    /// As it was when the memory was registered.
    port: Port,
    /// An empty region cannot be pinned, and is never read.
    regions: Vec<Option<Pinned>>,
    sink: Pinned,
    domain: Arc<Domain>,
}

impl Card {
    pub fn new(
        setup: &Arc<Setup>,
        port: Port,
        regions: &[Region],
        access: Access,
    ) -> Result<Self, TransportError> {
        let domain = open(&setup.library, &port.device)
            .map_err(|cause| TransportError::Unusable(format!("cannot open {port}: {cause}")))?;
        let gpu = regions.iter().find_map(Region::device).cloned();
        let pin = |region: &Region, access| {
            domain.pin(region, access).map_err(|cause| {
                let (place, hint) = match region.device() {
                    None => ("host", memlock_hint(&cause)),
                    Some(_) => ("GPU", "; it needs dmabuf or the nvidia-peermem module".into()),
                };
                let bytes: u64 = Region::lens(regions).iter().sum();
                TransportError::Unusable(format!(
                    "{port} cannot pin {bytes} bytes of {place} memory: {cause}{hint}"
                ))
            })
        };
        let sink = Region::allocate(setup.options.max_gap.0.max(1))
            .map_err(|cause| TransportError::Failed(cause.to_string()))?;
        let sink = pin(&sink, Access::Private)?;
        let regions = regions
            .iter()
            .map(|each| (each.info().len > 0).then(|| pin(each, access)).transpose())
            .collect::<Result<_, _>>()?;
        Ok(Self { setup: setup.clone(), gpu, port, regions, sink, domain })
    }

    /// A port that has been down may come back with another address.
    pub fn current_port(&self) -> Result<Port, TransportError> {
        let (Setup { options, listen, .. }, port) = (&*self.setup, &self.port);
        Port::probe(&port.device, &self.domain.device, port.number, options, *listen)
            .map_err(|reason| TransportError::Failed(format!("{port}: {reason}")))
    }

    /// Each region's address, with one of its keys.
    pub fn keyed(&self, key: fn(&Pinned) -> u32) -> Vec<Keyed> {
        let keyed = |pinned: &Pinned| Keyed { address: pinned.address(), key: key(pinned) };
        self.regions.iter().map(|region| region.as_ref().map(keyed).unwrap_or_default()).collect()
    }

    pub fn sink(&self) -> Keyed {
        Keyed { address: self.sink.address(), key: self.sink.local_key() }
    }

    pub fn create_queues(&self, count: usize, depth: Depth) -> Result<Queues, TransportError> {
        Queues::new(&self.domain, count, depth).map_err(|cause| {
            let (port, hint) = (&self.port, memlock_hint(&cause));
            TransportError::Failed(format!("cannot create queue pairs on {port}: {cause}{hint}"))
        })
    }

    pub fn address(&self, port: &Port, queues: &Queues) -> Address {
        let Port { info, gid, .. } = port;
        Address {
            ethernet: info.ethernet,
            lid: info.lid,
            gid: gid.address,
            needs_grh: info.needs_grh,
            mtu_bytes: info.mtu_bytes,
            responder_reads: self.domain.device.responder_reads(),
            queue_pairs: queues.numbers(),
        }
    }

    /// Joins `queues` to a peer's, whose address has been checked. May wait for the network.
    pub fn join(
        &self,
        port: &Port,
        queues: &Queues,
        peer: &Address,
        first_packet: u32,
        access: Access,
    ) -> Result<(), TransportError> {
        let (Port { info, gid, number, pkey_index, .. }, options) = (port, &self.setup.options);
        if info.ethernet != peer.ethernet {
            return Err(TransportError::Unusable(format!(
                "one side is on InfiniBand and the other on RoCE ({}); set `device` on both",
                port.describe()
            )));
        }
        let same_subnet = gid.address.octets()[..8] == peer.gid.octets()[..8];
        let global = info.ethernet || info.needs_grh || peer.needs_grh || !same_subnet;
        let path = PeerPath {
            port: *number,
            pkey_index: *pkey_index,
            lid: peer.lid,
            global: global.then_some((gid.index, peer.gid)),
            mtu_bytes: info.mtu_bytes.min(peer.mtu_bytes),
            service_level: options.service_level,
            traffic_class: options.traffic_class,
            ack_timeout_exponent: options.ack_timeout_exponent(),
            retries: options.retries,
            responder_reads: peer.responder_reads,
            first_packet,
        };
        queues.connect(&path, &peer.queue_pairs, access).map_err(|cause| {
            TransportError::Failed(format!(
                "{} has no route to {}: {cause}; check `device` and `gid_index` on both sides",
                port.describe(),
                peer.gid.to_canonical()
            ))
        })
    }
}

fn open(library: &Library, device: &str) -> io::Result<Arc<Domain>> {
    let opened = library.devices(|name| name == device)?.into_iter().find_map(|(_, each)| each);
    Domain::new(opened.ok_or(io::ErrorKind::NotFound)??)
}
