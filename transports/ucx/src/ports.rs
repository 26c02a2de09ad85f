//! The ports that UCX's `tcp` lane is held to.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use kvferry_engine::transport::TransportError;
use socket2::{Domain, Socket, Type};

#[derive(Clone)]
pub(crate) struct PortRange {
    pub host: IpAddr,
    pub range: RangeInclusive<u16>,
}

impl PortRange {
    /// UCX draws ports at random until it finds a free one, and never gives up.
    pub fn check_room(&self) -> Result<(), TransportError> {
        // Without `SO_REUSEADDR`, as UCX binds.
        let bind = |port| -> io::Result<()> {
            let address = SocketAddr::new(self.host, port);
            Socket::new(Domain::for_address(address), Type::STREAM, None)?.bind(&address.into())
        };
        if self.range.clone().any(|port| bind(port).is_ok()) {
            return Ok(());
        }
        let (first, last) = (self.range.start(), self.range.end());
        Err(TransportError::Unusable(format!(
            "no port from {first} to {last} is free for UCX's tcp lane; widen `ports`"
        )))
    }
}
