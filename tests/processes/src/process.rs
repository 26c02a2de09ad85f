//! A host process, as the router sees it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;

use kvferry_engine::Status;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::Serialize;

use crate::host::{Order, Reply};
use crate::{PATIENCE, Usage};

/// Takes the next reply to a call, which has to match the pattern, and passes on [`Gone`].
macro_rules! await_reply {
    ($call:expr, $pattern:pat => $value:expr) => {
        $call.next().map(|reply| match reply {
            $pattern => $value,
            reply => panic!("expected {}, and got {reply:?}", stringify!($pattern)),
        })
    };
}
pub(crate) use await_reply;

/// The process has been killed, as the test meant it to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gone;

/// A running [`host`](crate::host). Dropping it kills it.
pub struct Process {
    pid: Pid,
    child: Mutex<Child>,
    orders: Mutex<ChildStdin>,
    line: Arc<Line>,
    logger: Mutex<Option<JoinHandle<()>>>,
}

struct Line {
    name: String,
    /// `None` once the process has exited.
    calls: Mutex<Option<HashMap<u64, Sender<Reply>>>>,
    killed: AtomicBool,
    log: Mutex<Vec<String>>,
}

impl Process {
    /// Runs `command` as a `host` or a `store`. It dies with the calling thread.
    pub(crate) fn start(
        name: String,
        mut command: Command,
        kind: &str,
        spec: &impl Serialize,
    ) -> Self {
        command.arg(kind).arg(serde_json::to_string(spec).unwrap());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let calls = Mutex::new(Some(HashMap::new()));
        let line = Arc::new(Line { name, calls, killed: false.into(), log: Mutex::default() });

        // By way of `eprintln`, a test shows its hosts' logs only if it fails.
        let log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let keeper = line.clone();
        let logger = std::thread::spawn(move || log.for_each(|text| keeper.note(text)));
        let (replies, reader) = (BufReader::new(child.stdout.take().unwrap()), line.clone());
        std::thread::spawn(move || reader.deliver(replies));

        let (pid, orders) = (Pid::from_child(&child), child.stdin.take().unwrap().into());
        Self { pid, child: child.into(), orders, line, logger: Some(logger).into() }
    }

    /// Sends an order, whose replies may be awaited or not.
    pub fn call(&self, order: &Order) -> Call {
        self.ask(order)
    }

    pub(crate) fn ask(&self, order: &impl Serialize) -> Call {
        static NEXT_CALL: AtomicU64 = AtomicU64::new(1);
        let number = NEXT_CALL.fetch_add(1, Ordering::Relaxed);
        let (sender, replies) = mpsc::channel();
        self.line.calls.lock().as_mut().map(|calls| calls.insert(number, sender));
        let text = serde_json::to_string(&(number, order)).unwrap() + "\n";
        // If the process is dead, waiting for a reply says so.
        let _ = self.orders.lock().write_all(text.as_bytes());
        Call { number, replies, line: self.line.clone() }
    }

    /// Who it is.
    pub fn name(&self) -> &str {
        &self.line.name
    }

    /// Where its engine listens. This waits until that has started.
    pub fn address(&self) -> SocketAddr {
        await_reply!(self.call(&Order::Address), Reply::Address(address) => address).unwrap()
    }

    /// What its engine is doing.
    pub fn status(&self) -> Result<Status, Gone> {
        await_reply!(self.call(&Order::Status), Reply::Status(status) => status)
    }

    /// The sum of its engine's counters of this name.
    pub fn count(&self, name: &str) -> u64 {
        await_reply!(self.call(&Order::Count(name.into())), Reply::Count(count) => count).unwrap()
    }

    /// How many lines of its log have `text`: so far, or in all once it has been killed.
    pub fn logged(&self, text: &str) -> usize {
        self.line.log.lock().iter().filter(|line| line.contains(text)).count()
    }

    /// What it takes of the machine.
    pub fn usage(&self) -> Usage {
        Usage::of(self.pid)
    }

    /// `kill -9`.
    pub fn kill(&self) {
        self.line.killed.store(true, Ordering::SeqCst);
        let mut child = self.child.lock();
        let _ = child.kill().and_then(|()| child.wait());
        self.logger.lock().take().map(JoinHandle::join);
    }

    /// `kill -STOP`. Returns once every thread has stopped.
    pub fn stop(&self) {
        kill_process(self.pid, Signal::STOP).unwrap();
        let (_, status) = waitpid(Some(self.pid), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "{} has died", self.name());
    }

    /// `kill -CONT`.
    pub fn resume(&self) {
        kill_process(self.pid, Signal::CONT).unwrap();
    }

    /// Has it shut down, check its endings and its blocks one last time, and exit.
    pub(crate) fn quit(&self) {
        self.line.killed.store(true, Ordering::SeqCst);
        self.call(&Order::Quit).next().unwrap_err();
        assert!(self.child.lock().wait().unwrap().success(), "{} found a fault", self.name());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Line {
    fn note(&self, text: String) {
        eprintln!("{}: {text}", self.name);
        self.log.lock().push(text);
    }

    fn deliver(&self, replies: impl BufRead) {
        // A process that is killed may leave half a line.
        let parse = |text: std::io::Result<String>| serde_json::from_str(&text.ok()?).ok();
        for (number, reply) in replies.lines().map_while::<(u64, Reply), _>(parse) {
            if let Some(call) = self.calls.lock().as_ref().and_then(|calls| calls.get(&number)) {
                let _ = call.send(reply);
            }
        }
        *self.calls.lock() = None;
    }
}

/// The replies to one order.
pub struct Call {
    pub(crate) number: u64,
    replies: Receiver<Reply>,
    line: Arc<Line>,
}

impl Call {
    /// Waits for the next reply.
    pub fn next(&self) -> Result<Reply, Gone> {
        let Line { name, killed, .. } = &*self.line;
        self.replies.recv_timeout(PATIENCE).map_err(|why| {
            assert!(why != RecvTimeoutError::Timeout, "{name} left call {} open", self.number);
            assert!(killed.load(Ordering::SeqCst), "{name} has died by itself");
            Gone
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.line.calls.lock().as_mut().map(|calls| calls.remove(&self.number));
    }
}
