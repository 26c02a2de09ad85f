//! Where a benchmark's tickets come from: an instance of its own, or one on another host.
//!
//! Between hosts there is no router to carry tickets. The listener keeps one offer ready, and
//! beside it a second hold whose request id is a [`Notice`]. So tickets travel in the listener's
//! status, over the engine's authenticated link, and the benchmark opens no port of its own.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::bail;
use serde::{Deserialize, Serialize};

use super::workload::Scenario;
use crate::cli::handoff::{Instance, Prompt, Request};
use crate::cli::target::observer;
use crate::{Config, Engine, Error, ErrorKind, Ticket};

/// An offer that nobody came for is replaced this often.
const LISTENER_LEASE: Duration = Duration::from_secs(3600);
/// For a listener that was started at the same moment.
const PATIENCE_TO_LISTEN: Duration = Duration::from_secs(3);
/// For a listener to allocate its pools, or to fill the next request.
const PATIENCE_TO_OFFER: Duration = Duration::from_secs(60);

/// A request that is ready to be pulled.
pub struct Ready {
    pub prompt: Prompt,
    pub ticket: Ticket,
    /// How long the offer kept the producer's thread, where that is known.
    pub offer_call: Option<Duration>,
}

pub trait Source {
    /// The next request. Its blocks hold its KV only if it is `to_be_checked`.
    fn next(&mut self, to_be_checked: bool) -> anyhow::Result<Ready>;

    /// Waits until the producer is idle again.
    fn settle(&mut self, ticket: Ticket) -> anyhow::Result<()>;
}

pub struct Local {
    pub prefill: Instance,
    pub prompt: Prompt,
}

impl Local {
    /// The next request, which has not been offered yet.
    pub fn place(&mut self, to_be_checked: bool) -> anyhow::Result<Request> {
        self.prompt.seed += 1;
        let request = self.prefill.place(self.prompt)?;
        if to_be_checked {
            self.prefill.fill(&request)?;
        }
        Ok(request)
    }
}

impl Source for Local {
    fn next(&mut self, to_be_checked: bool) -> anyhow::Result<Ready> {
        let request = self.place(to_be_checked)?;
        let offered = self.prefill.offer(self.prompt.name(), &request, None)?;
        Ok(Ready { prompt: self.prompt, ticket: offered.ticket, offer_call: Some(offered.call) })
    }

    fn settle(&mut self, ticket: Ticket) -> anyhow::Result<()> {
        self.prefill.await_read(ticket)
    }
}

#[derive(Serialize, Deserialize)]
struct Notice {
    bench: String,
    prompt: Prompt,
    ticket: Ticket,
}

/// Offers one request after another, until the process is ended.
pub fn listen(
    mut prefill: Instance,
    scenario: &Scenario,
    json: bool,
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let (address, title) = (prefill.address(), scenario.title());
    if json {
        writeln!(out, "{}", serde_json::json!({ "listening": address }))?;
    } else {
        writeln!(out, "Serving {title}, on {address}. Ctrl-C stops it.")?;
    }
    out.flush()?;
    let mut prompt = Prompt { seed: 0, tokens: scenario.tokens };
    loop {
        prompt.seed += 1;
        let request = prefill.place(prompt)?;
        prefill.fill(&request)?;
        let ticket = prefill.offer(prompt.name(), &request, Some(LISTENER_LEASE))?.ticket;
        let notice = Notice { bench: title.clone(), prompt, ticket };
        let posted =
            prefill.offer(serde_json::to_string(&notice)?, &request, Some(2 * LISTENER_LEASE))?;
        prefill.await_release(notice.ticket)?;
        prefill.withdraw(posted.ticket)?;
    }
}

pub struct Remote {
    observer: Engine,
    address: String,
    title: String,
    last_seed: Option<u64>,
}

impl Remote {
    /// Fails unless a listener at `address` serves this very scenario.
    pub fn find(config: &Config, address: &str, scenario: &Scenario) -> anyhow::Result<Self> {
        let (address, title) = (address.to_owned(), scenario.title());
        let remote = Self { observer: observer(config)?, address, title, last_seed: None };
        remote.fresh_notice()?;
        Ok(remote)
    }

    fn fresh_notice(&self) -> anyhow::Result<Notice> {
        let (start, Self { address, title, .. }) = (Instant::now(), self);
        while start.elapsed() < PATIENCE_TO_OFFER {
            let holds = match self.observer.inspect(address) {
                Ok(inspection) => inspection.status.holds,
                Err(error)
                    if error.kind() == ErrorKind::PeerLost
                        && start.elapsed() < PATIENCE_TO_LISTEN =>
                {
                    Vec::new()
                }
                Err(error) => return Err(error.into()),
            };
            match holds.iter().find_map(|hold| serde_json::from_str::<Notice>(&hold.request).ok()) {
                Some(Notice { bench, .. }) if bench != *title => bail!(Error::config(format!(
                    "{address} serves {bench:?}, not {title:?}; give both ends the same flags"
                ))),
                Some(notice) if Some(notice.prompt.seed) != self.last_seed => return Ok(notice),
                _ => thread::sleep(Duration::from_millis(5)),
            }
        }
        bail!("{address} offers nothing to pull; is it running `kvferry bench --listen`?")
    }
}

impl Source for Remote {
    fn next(&mut self, _to_be_checked: bool) -> anyhow::Result<Ready> {
        let Notice { prompt, ticket, .. } = self.fresh_notice()?;
        self.last_seed = Some(prompt.seed);
        Ok(Ready { prompt, ticket, offer_call: None })
    }

    /// The next notice is the sign that the listener is idle. Waiting for it here also leaves no
    /// spent ticket for the next run to find.
    fn settle(&mut self, _ticket: Ticket) -> anyhow::Result<()> {
        self.fresh_notice().map(drop)
    }
}
