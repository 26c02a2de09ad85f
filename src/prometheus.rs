//! An HTTP endpoint that shows this process's metrics to Prometheus.

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use kvferry_engine::process::{self, Lobby, NotInherited};
use kvferry_engine::telemetry::{BYTES_BOUNDS, SECONDS_BOUNDS};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::{Error, Role};

/// For one scrape, so that a client that goes silent frees its place.
const SCRAPE_TIME: Duration = Duration::from_secs(10);
/// A request's line and headers.
const REQUEST_BYTES: u64 = 16 << 10;
/// How often recorded times are folded into buckets, which bounds their memory.
const UPKEEP: Duration = Duration::from_secs(5);

/// The `metrics` crate has one recorder a process, so endpoints last as long as the process.
static EXPORTER: Mutex<Option<Exporter>> = Mutex::new(None);

struct Exporter {
    metrics: PrometheusHandle,
    addresses: BTreeSet<SocketAddr>,
}

/// Where an engine of `role` serves: ranks share their scheduler's config, so each counts on from
/// its port.
pub(crate) fn address(listen: &str, role: Role) -> Result<SocketAddr, Error> {
    let wrong = |cause: &dyn std::fmt::Display| {
        Error::config(format!(
            "`metrics_listen` is {listen:?}: {cause}; write it like 127.0.0.1:9400"
        ))
    };
    let mut addresses = listen.trim().to_socket_addrs().map_err(|cause| wrong(&cause))?;
    let mut address = addresses.next().ok_or_else(|| wrong(&"the host has no address"))?;
    if address.port() == 0 {
        return Err(wrong(&"nobody could find port 0"));
    }
    if let Role::Rank { rank, .. } = role {
        let port = u16::try_from(u64::from(address.port()) + 1 + u64::from(rank));
        address.set_port(port.map_err(|_| wrong(&format!("no port is left for rank {rank}")))?);
    }
    Ok(address)
}

/// Serves `/metrics` on `address`, unless this process already does.
pub(crate) fn serve(address: SocketAddr) -> Result<(), Error> {
    let mut exporter = EXPORTER.lock();
    let exporter = match &mut *exporter {
        Some(exporter) => exporter,
        none => none.insert(Exporter { metrics: install()?, addresses: BTreeSet::new() }),
    };
    if !exporter.addresses.contains(&address) {
        spawn(address, exporter.metrics.clone()).map_err(|cause| {
            let cause = process::explain(&cause);
            Error::config(format!("`metrics_listen`: cannot serve on {address}: {cause}"))
        })?;
        exporter.addresses.insert(address);
    }
    Ok(())
}

fn install() -> Result<PrometheusHandle, Error> {
    PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS_BOUNDS)
        .and_then(|it| it.set_buckets_for_metric(Matcher::Suffix("_bytes".into()), BYTES_BOUNDS))
        .and_then(PrometheusBuilder::install_recorder)
        .map_err(|cause| {
            Error::config(format!(
                "`metrics_listen`: {cause}; a program with its own recorder needs no such key"
            ))
        })
}

fn spawn(address: SocketAddr, metrics: PrometheusHandle) -> io::Result<()> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let runtime = process::runtime()?;
    let listener = {
        let _inside = runtime.enter();
        NotInherited::new(TcpListener::from_std(listener)?)
    };
    std::thread::Builder::new()
        .name("kvf-metrics".into())
        .spawn(move || {
            runtime.spawn(keep_up(metrics.clone()));
            runtime.block_on(accept(listener, metrics));
        })
        .map(drop)
}

async fn keep_up(metrics: PrometheusHandle) {
    loop {
        sleep(UPKEEP).await;
        metrics.run_upkeep();
    }
}

async fn accept(listener: NotInherited<TcpListener>, metrics: PrometheusHandle) {
    let mut lobby = Lobby::default();
    let serve = |(stream, _), _| {
        let metrics = metrics.clone();
        async move { _ = timeout(SCRAPE_TIME, answer(stream, &metrics)).await }
    };
    loop {
        lobby.receive(listener.accept().await, serve).await;
    }
}

async fn answer(mut stream: TcpStream, metrics: &PrometheusHandle) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    // Closing with headers unread would reset the connection under the answer.
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let path = request.strip_prefix("GET ").and_then(|rest| rest.split([' ', '?']).next());
    let (status, body) = match path {
        Some("/metrics") => ("200 OK", metrics.render()),
        _ => ("404 Not Found", "Only GET /metrics is served.\n".to_owned()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes()).await
}
