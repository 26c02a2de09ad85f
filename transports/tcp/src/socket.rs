//! The settings of sockets.
#![allow(unsafe_code)]

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::time::Duration;

use kvferry_engine::process::NotInherited;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpSocket;

/// A stream's socket, once it belongs to one of the transport's threads.
pub(crate) type Driven = NotInherited<mio::net::TcpStream>;

/// Within one host, bytes that are received soon after they were sent are still in the processor's
/// cache. Elsewhere the kernel sizes the buffers, to the link's delay.
const LOCAL_BUFFER_BYTES: usize = 512 << 10;
/// Loopback takes tens of microseconds, unless it has been given a delay.
const LOCAL_ROUND_TRIP: Duration = Duration::from_micros(500);

/// The kernel counts probes in whole seconds.
const SHORTEST_PROBE: Duration = Duration::from_secs(1);
const LONGEST_PROBE: Duration = Duration::from_secs(60);
/// It counts the timeout in milliseconds, in 31 bits.
const LONGEST_PATIENCE: Duration = Duration::from_millis(i32::MAX as u64);

/// A socket that is bound to `address`, and where that is a rail's, to its `device`.
pub(crate) fn bound(address: SocketAddr, device: Option<&str>) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(address.port() != 0)?;
    if let Some(device) = device {
        // Before Linux 5.7 this needs a privilege.
        static WARNED: Once = Once::new();
        if let Err(cause) = socket.bind_device(Some(device.as_bytes())) {
            WARNED.call_once(|| tracing::warn!(device, %cause, "a rail cannot be tied to its card, so the routes choose one"));
        }
    }
    socket.bind(address).map(|()| socket)
}

/// Sets the congestion control of the streams that `listener` will accept, which send the payload.
pub(crate) fn set_congestion_control(listener: &TcpSocket, chosen: Option<&str>) -> io::Result<()> {
    let listener = SockRef::from(listener);
    if let Some(name) = chosen {
        return listener.set_tcp_congestion(name.as_bytes());
    }
    // BBR paces a burst out over a round trip, and every pull is a burst. Reno is always allowed.
    if listener.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        let _ =
            listener.set_tcp_congestion(b"cubic").or_else(|_| listener.set_tcp_congestion(b"reno"));
    }
    Ok(())
}

/// Makes the kernel break a stream whose packets get no answer for `patience`. The engine's own
/// stall timer cannot see that while other streams move, and the probes keep firewalls open.
pub(crate) fn break_if_unanswered(
    socket: &tokio::net::TcpStream,
    patience: Duration,
) -> io::Result<()> {
    let (socket, pause) =
        (SockRef::from(socket), (patience / 2).clamp(SHORTEST_PROBE, LONGEST_PROBE));
    socket
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(SHORTEST_PROBE))?;
    socket.set_tcp_user_timeout(Some(patience.clamp(2 * SHORTEST_PROBE, LONGEST_PATIENCE)))
}

/// Takes a socket from the control thread's runtime, for one of the transport's threads.
pub(crate) fn into_driven(socket: tokio::net::TcpStream) -> io::Result<Driven> {
    let socket = socket.into_std()?;
    socket.set_nodelay(true)?;
    let (own, peer) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
    if (own == peer || peer.is_loopback()) && round_trip(&socket) < Some(LOCAL_ROUND_TRIP) {
        // Where this is refused, the stream is merely slower.
        let _ = SockRef::from(&socket).set_send_buffer_size(LOCAL_BUFFER_BYTES);
        let _ = SockRef::from(&socket).set_recv_buffer_size(LOCAL_BUFFER_BYTES);
    }
    Ok(NotInherited::new(mio::net::TcpStream::from_std(socket)))
}

/// As the kernel has measured it, if it says.
fn round_trip(socket: &TcpStream) -> Option<Duration> {
    // SAFETY: the struct holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, into, &mut len)
    };
    (result == 0).then(|| Duration::from_micros(info.tcpi_rtt.into()))
}
