//! Child processes that take orders, and that end when their parent does, however it ends.
//!
//! A child's standard input is one end of a socket pair, which carries a line of JSON each way per
//! order. Its standard output goes to standard error, because native libraries log there.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// How long a child may take to shut down in order, once nobody gives it orders.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Launcher {
    /// What starts another `kvferry`; empty for this executable.
    command: Vec<OsString>,
    secret: Option<String>,
}

impl Launcher {
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, secret: None }
    }

    /// One whose children have `secret` in place of this process's `KVFERRY_SECRET`.
    pub fn with_secret(&self, secret: Option<String>) -> Self {
        Self { command: self.command.clone(), secret }
    }

    /// Starts the hidden `subcommand`. `name` says in errors which process is meant.
    pub fn spawn(&self, subcommand: &str, name: String) -> anyhow::Result<Process> {
        let (program, first_args) = match self.command.split_first() {
            Some((program, first_args)) => (program.into(), first_args),
            None => (std::env::current_exe().context("cannot find this executable")?, &[][..]),
        };
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(&program)
            .args(first_args)
            .arg(subcommand)
            .envs(self.secret.iter().map(|secret| ("KVFERRY_SECRET", secret)))
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()
            .with_context(|| format!("cannot start {} as {name}", program.display()))?;
        Ok(Process { name, child, link: BufReader::new(ours) })
    }
}

/// A child that takes orders. Dropping it ends the process.
pub(super) struct Process {
    name: String,
    child: Child,
    link: BufReader<UnixStream>,
}

impl Process {
    pub fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> anyhow::Result<T> {
        self.send(order)?;
        self.reply()
    }

    /// Gives an order without waiting, so that several children work at once.
    pub fn send(&mut self, order: &impl Serialize) -> anyhow::Result<()> {
        write_line(self.link.get_ref(), order).map_err(|_| self.died())
    }

    pub fn reply<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let mut line = String::new();
        if self.link.read_line(&mut line).is_err() || !line.ends_with('\n') {
            return Err(self.died());
        }
        serde_json::from_str::<Result<T, Error>>(&line)?.with_context(|| self.name.clone())
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn died(&mut self) -> anyhow::Error {
        match self.child.wait() {
            Ok(status) => anyhow!("{} ended unexpectedly ({status})", self.name),
            Err(cause) => anyhow!("{} is gone: {cause}", self.name),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.link.get_ref().shutdown(Shutdown::Both);
        let deadline = Instant::now() + GRACE;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.kill();
    }
}

/// The child's end of the link.
pub(super) struct Parent {
    link: UnixStream,
    orders: Receiver<String>,
}

impl Parent {
    /// From now on, this process outlives its parent by no more than [`GRACE`].
    pub fn connect() -> anyhow::Result<Self> {
        let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        link.local_addr().context("this command is only for processes that kvferry starts")?;
        let lines = BufReader::new(link.try_clone()?).lines();
        // The parent waits for each reply, so the reader never blocks here and always sees the end.
        let (sender, orders) = sync_channel(1);
        thread::Builder::new().name("kvf-parent".into()).spawn(move || {
            let _ = lines.map_while(Result::ok).try_for_each(|line| sender.send(line));
            drop(sender);
            thread::sleep(GRACE);
            std::process::exit(1);
        })?;
        Ok(Self { link, orders })
    }

    /// The next order, or `None` once the parent has finished or died.
    pub fn order<O: DeserializeOwned>(&self) -> anyhow::Result<Option<O>> {
        self.order_during(|| Ok(false))
    }

    /// As [`Self::order`], and meanwhile calls `work` for as long as that has more to do.
    pub fn order_during<O: DeserializeOwned>(
        &self,
        mut work: impl FnMut() -> Result<bool, Error>,
    ) -> anyhow::Result<Option<O>> {
        let line = loop {
            match self.orders.try_recv() {
                Err(TryRecvError::Empty) if work()? => {}
                Err(_) => break self.orders.recv().ok(),
                Ok(line) => break Some(line),
            }
        };
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }

    /// Answers the last order. If the parent is gone, the next call of [`Self::order`] says so.
    pub fn reply<T: Serialize>(&self, result: Result<T, Error>) {
        let _ = write_line(&self.link, &result);
    }
}

fn write_line(mut link: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    link.write_all(&line)
}
