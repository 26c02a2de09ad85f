//! A child that owns GPU memory, and does as it is told: it runs `cuda_ipc` alone, or an engine.

mod child;
mod mirror;
mod proxy;

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use kvferry_engine::Ticket;
use kvferry_engine::layout::BlockId;
use kvferry_engine::transport::TransportError;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::mirror::Mirrors;

/// Holds the child's device.
const CHILD: &str = "KVFERRY_TEST_SECOND_PROCESS";

/// A kind of GPU memory. All but the first are virtual, in pieces of 2 MiB.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    Ordinary,
    Descriptor,
    Fabric,
    NoHandle,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Allocate {
        kind: Kind,
        bytes: u64,
    },
    Write {
        address: u64,
        bytes: Vec<u8>,
    },
    Free {
        address: u64,
    },
    /// Addresses and lengths.
    Register(Vec<(u64, u64)>),
    Answer {
        endpoint: usize,
        request: Vec<u8>,
    },
    /// Answered with whether the transport has let go of the memory.
    Deregister {
        endpoint: usize,
    },
    StartEngine {
        kind: Kind,
        transports: Vec<String>,
        seed: u64,
    },
    Offer(Vec<BlockId>),
    Pull(String, Vec<BlockId>),
    DeregisterAndFree,
}

#[derive(Debug)]
pub struct SecondProcess {
    child: Mutex<Child>,
    socket: Mutex<UnixStream>,
    mirrors: Mirrors,
}

impl SecondProcess {
    pub fn start(device: u32, variables: impl IntoIterator<Item = (String, String)>) -> Arc<Self> {
        let (socket, childs_end) = UnixStream::pair().unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "--nocapture", "second_process::a_killed_child_answers_no_more"])
            .env(CHILD, device.to_string())
            .envs(variables)
            .stdin(OwnedFd::from(childs_end))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Arc::new(Self { child: child.into(), socket: socket.into(), mirrors: Mirrors::default() })
    }

    /// Layer `n` of its cache holds the noise of `seed + n`.
    pub fn start_engine(&self, kind: Kind, transports: &[&str], seed: u64) {
        let transports = transports.iter().map(|name| name.to_string()).collect();
        self.ask(&Order::StartEngine { kind, transports, seed }).unwrap()
    }

    pub fn offer(&self, blocks: &[BlockId]) -> Ticket {
        self.ask::<String>(&Order::Offer(blocks.into())).unwrap().parse().unwrap()
    }

    pub fn pull(&self, ticket: &Ticket, blocks: &[BlockId]) {
        self.ask(&Order::Pull(ticket.to_string(), blocks.into())).unwrap()
    }

    pub fn freeze(&self) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.lock().id() as i32, libc::SIGSTOP) }, 0);
    }

    /// It overwrites the cache in between, as its next user would.
    pub fn deregister_and_free(&self) {
        self.ask(&Order::DeregisterAndFree).unwrap()
    }

    pub fn kill(&self) {
        let mut child = self.child.lock();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    fn ask<T: DeserializeOwned>(&self, order: &Order) -> Result<T, TransportError> {
        let mut socket = self.socket.lock();
        send(&mut socket, order).and_then(|()| receive(&mut socket)).map_err(TransportError::failed)
    }
}

impl Drop for SecondProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

fn send(socket: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).unwrap();
    socket.write_all(&bytes.len().to_ne_bytes())?;
    socket.write_all(&bytes)
}

fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> io::Result<T> {
    let mut len = 0_usize.to_ne_bytes();
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut bytes)?;
    Ok(postcard::from_bytes(&bytes).unwrap())
}

/// This is also where every child starts.
#[test]
fn a_killed_child_answers_no_more() {
    if let Ok(device) = std::env::var(CHILD) {
        child::serve(device.parse().unwrap());
    }
    let child = SecondProcess::start(0, []);
    let allocate = || child.ask::<u64>(&Order::Allocate { kind: Kind::Ordinary, bytes: 1 });
    assert!(allocate().is_ok());
    child.kill();
    assert!(allocate().is_err());
}
