//! The one thread that makes every UCX call for a cache.
//!
//! Nothing of UCX is shared, so an endpoint cannot be closed under a call that is using it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{TransportError, Workers};
use tokio::sync::watch;

use crate::gate::Gate;
use crate::inbox::{self, Command, Inbox, LinkId, Sender, stopped};
use crate::link::Link;
use crate::local::{Local, Setup};
use crate::sys;

/// How long to poll for more before sleeping: a few round trips, and a few wake-ups' cost.
const SPIN: Duration = Duration::from_micros(100);
/// The longest sleep while gets are under way, and so how late a cancelled read is noticed.
const TICK: Duration = Duration::from_millis(5);
/// How long, at the end, to wait for gets that can write only staging slots.
const LINGER: Duration = Duration::from_secs(1);

/// Starts the thread and waits until it has mapped `regions`.
pub(crate) fn start(
    workers: &Workers,
    setup: Arc<Setup>,
    regions: Vec<Region>,
    running: watch::Receiver<()>,
) -> Result<Sender, TransportError> {
    let failed = |cause| TransportError::Failed(format!("cannot start a thread: {cause}"));
    let (sender, inbox) = inbox::new().map_err(failed)?;
    let (mapped, outcome) = mpsc::channel();
    // A tuple drops in order, so whoever waits for `running` finds the regions given back.
    let kept = (regions, running);
    let body = move || {
        let kept = &kept;
        match Local::new(&setup, &kept.0) {
            Ok(local) => {
                let _ = mapped.send(Ok(()));
                Thread { links: BTreeMap::new(), local: Rc::new(local) }.run(&inbox);
            }
            Err(error) => drop(mapped.send(Err(error))),
        }
    };
    let thread = workers.spawn("ucx", body).map_err(failed)?;
    if let Err(error) = outcome.recv().unwrap_or_else(|_| Err(stopped())) {
        let _ = thread.join();
        return Err(error);
    }
    Ok(sender)
}

struct Thread {
    links: BTreeMap<LinkId, Link>,
    local: Rc<Local>,
}

impl Thread {
    fn run(mut self, inbox: &Inbox) {
        let (mut moved_at, mut swept_at) = (Instant::now(), Instant::now());
        loop {
            match inbox.commands.try_recv() {
                Ok(command) => {
                    self.obey(command);
                    moved_at = Instant::now();
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return self.wind_down(),
            }
            if swept_at.elapsed() >= TICK {
                self.links.values_mut().for_each(Link::drop_cancelled);
                swept_at = Instant::now();
            }
            if self.advance() {
                moved_at = Instant::now();
            } else if moved_at.elapsed() >= SPIN {
                // The bell is silenced first, so a command is either seen here or rings it again.
                inbox.silence();
                match inbox.commands.try_recv() {
                    Ok(command) => self.obey(command),
                    Err(_) => self.sleep(inbox),
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Welcome(reply) => drop(reply.send(self.local.welcome())),
            Command::Open { link, welcome, regions, reply } => {
                match Link::new(self.local.clone(), welcome, &regions) {
                    Ok(new) => self.links.entry(link).or_insert(new).open(reply),
                    Err(error) => drop(reply.send(Err(error))),
                }
            }
            Command::Read { link, read, reply } => {
                if let Some(link) = self.links.get_mut(&link) {
                    link.admit(read, reply);
                }
            }
            Command::Close(link) => {
                if let Some(link) = self.links.get_mut(&link) {
                    link.release();
                }
            }
        }
    }

    /// Says whether anything happened.
    fn advance(&mut self) -> bool {
        let mut moved = self.local.worker_if_started().is_some_and(|worker| worker.progress());
        self.links.retain(|_, link| {
            moved |= link.advance();
            !link.is_over()
        });
        moved
    }

    fn sleep(&self, inbox: &Inbox) {
        let timeout = self.links.values().any(Link::is_busy).then_some(TICK);
        match self.local.worker_if_started().map(|worker| worker.arm()) {
            None => sys::wait(&[inbox.bell()], None),
            Some(Ok(Some(events))) => sys::wait(&[inbox.bell(), events], timeout),
            Some(Ok(None)) => std::thread::yield_now(),
            Some(Err(_)) => sys::wait(&[inbox.bell()], Some(TICK)),
        }
    }

    fn wind_down(mut self) {
        self.links.values_mut().for_each(Link::release);
        let deadline = Instant::now() + LINGER;
        self.advance_while(|this| {
            this.links.values().any(|link| link.can_write_cache() || Instant::now() < deadline)
        });
        // The worker takes with it the endpoints that UCX made for its consumers.
        let gate = self.local.worker_if_started().and(self.local.gate.as_ref());
        let closing = gate.map(Gate::ask_to_close);
        self.advance_while(|_| closing.as_ref().is_some_and(|closing| !closing.may_proceed()));
        drop(self);
    }

    fn advance_while(&mut self, waiting: impl Fn(&Self) -> bool) {
        while waiting(self) {
            if !self.advance() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
