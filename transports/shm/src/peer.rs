//! A producer that has proved which process it is, and the copies out of it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use kvferry_engine::memory::{Place, Region};
use kvferry_engine::transfer::{Axis, Batch, Ends, Shape, Transfer};
use kvferry_engine::transport::{BoardView, Context, GrantId, Producer, TransportError};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::local::{Row, Stores};
use crate::mapped::Mapping;
use crate::permission;
use crate::remote::{self, Gather};
use crate::service::{ANOTHER_HOST, Challenge, Exposed, Hello, Scope, VERSION, Welcome, proof};

pub(crate) struct Peer {
    pid: Pid,
    pidfd: OwnedFd,
    sources: Vec<Source>,
    source_lens: Vec<u64>,
    targets: Arc<[Region]>,
    target_lens: Vec<u64>,
    board: Option<BoardView>,
}

enum Source {
    /// At this address in the producer.
    Remote(u64),
    Mapped(Mapping),
}

impl Peer {
    pub async fn meet(
        producer: &Producer,
        targets: Arc<[Region]>,
        context: &Context,
    ) -> Result<Self, TransportError> {
        if producer.regions.iter().any(|region| region.place != Place::Host) {
            return Err(TransportError::unusable("the producer's cache is not in host memory"));
        }
        let mut challenge = Challenge::default();
        getrandom::fill(&mut challenge).map_err(TransportError::failed)?;
        let hello = Hello { version: VERSION, scope: Scope::current(), challenge };
        let asked_at = Instant::now();
        let hello = postcard::to_stdvec(&hello).map_err(TransportError::failed)?;
        let answer = producer.service.call(hello).await.map_err(|error| match error {
            TransportError::Unusable(cause) if cause == ANOTHER_HOST => {
                TransportError::NotApplicable(cause)
            }
            error => error,
        })?;

        let source_lens: Vec<_> = producer.regions.iter().map(|region| region.len).collect();
        let (welcome, pid) = Welcome::decode(&answer, &source_lens)
            .ok_or_else(|| TransportError::failed("the producer's answer is malformed"))?;
        let regions = || welcome.regions.iter().zip(source_lens.iter().copied());
        let expected =
            proof(&challenge, regions().map(|(region, len)| (region.address, len)), welcome.board);
        let pidfd = prove(pid, &welcome, expected.into())?;

        let mut unmapped = None;
        let open = |(region, len): (&Exposed, _)| {
            let mapping = region.file.map(|file| Mapping::new(pid, file, len));
            let mapping = mapping.and_then(|it| it.map_err(|cause| unmapped = Some(cause)).ok());
            mapping.map_or(Source::Remote(region.address), Source::Mapped)
        };
        let sources = regions().map(open).collect();
        if let Some(cause) = unmapped {
            let cause = format!("cannot map the shared pool of process {pid}: {cause}");
            if !context.may_fall_back(&cause) {
                return Err(TransportError::Unusable(cause));
            }
        }
        let target_lens = Region::lens(&targets);
        let board = welcome.board.map(|notice| BoardView::new(notice, asked_at));
        let peer = Self { pid, pidfd, sources, source_lens, targets, target_lens, board };
        // The pidfd was opened before the proof was read, so if it is alive now, the proof was its.
        peer.check_alive()?;
        Ok(peer)
    }

    /// Readable once the producer has exited.
    pub fn watch(&self) -> io::Result<AsyncFd<OwnedFd>> {
        // SAFETY: an `OwnedFd` keeps its descriptor open, and the same, for as long as it lives.
        Ok(unsafe { AsyncFd::register_with_interest(self.pidfd.try_clone()?, Interest::READABLE) }?)
    }

    /// Whether no region needs a system call to be read.
    pub fn is_mapped(&self) -> bool {
        self.sources.iter().all(|source| matches!(source, Source::Mapped(_)))
    }

    /// Whether the producer's memory says that `grant` is open.
    pub fn shows(&self, grant: GrantId) -> bool {
        let peek = |address| {
            let mut word = [0; size_of::<u64>()];
            remote::peek(self.pid, address, &mut word).ok().map(|()| u64::from_ne_bytes(word))
        };
        self.board.is_some_and(|board| board.shows(grant, peek))
    }

    /// While this holds, the pid has not been given to another process.
    pub fn check_alive(&self) -> Result<(), TransportError> {
        let mut fds = [PollFd::new(&self.pidfd, PollFlags::IN)];
        match rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) {
            Ok(0) => Ok(()),
            Ok(_) => Err(exited()),
            Err(cause) => {
                Err(TransportError::failed(format!("cannot watch the producer: {cause}")))
            }
        }
    }

    pub async fn check_bounds(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let checked = transfer.check_bounds(&self.source_lens, &self.target_lens).await;
        checked.map_err(TransportError::failed)
    }

    pub fn copy(
        &self,
        mut piece: Transfer,
        stores: Stores,
        gather: &mut Gather,
    ) -> Result<(), TransportError> {
        piece.check_source(&self.source_lens).map_err(TransportError::failed)?;
        piece.check_target(&self.target_lens).map_err(TransportError::failed)?;
        piece.batches.retain(|batch| batch.bytes() > 0);
        piece.batches.iter_mut().for_each(follow_source);
        let mut reading = gather.start(self.pid, stores);
        let copied = piece.batches.iter().try_for_each(|batch| {
            batch.page_starts().try_for_each(|Ends { source, target }| {
                let to = self.targets[target.region as usize].address() + target.offset;
                let (from, is_mapped) = match &self.sources[source.region as usize] {
                    Source::Remote(address) => (address + source.offset, false),
                    Source::Mapped(mapping) => (mapping.address() + source.offset, true),
                };
                let Shape { outer, inner, run_bytes } = batch.shape;
                (0..outer.count).try_for_each(|index| {
                    let from = (from + index * outer.stride.source) as usize;
                    let to = (to + index * outer.stride.target) as usize;
                    let row = Row { from, to, len: run_bytes as usize, axis: inner };
                    // SAFETY: the row is in bounds at both ends, and `self` outlives `reading`.
                    unsafe { if is_mapped { reading.add_mapped(row) } else { reading.add(row) } }
                })
            })
        });
        copied.and_then(|()| reading.flush()).map_err(|cause| match cause.raw_os_error() {
            Some(libc::ESRCH) => exited(),
            _ => TransportError::failed(format!("cannot read the producer's memory: {cause}")),
        })
    }
}

/// Orders a page's runs by their source, so that neighbours there can be read as one.
fn follow_source(Batch { shape, .. }: &mut Batch) {
    let spacing = |axis: Axis| (axis.count == 1, axis.stride.source);
    if spacing(shape.outer) < spacing(shape.inner) {
        std::mem::swap(&mut shape.outer, &mut shape.inner);
    }
}

fn prove(pid: Pid, welcome: &Welcome, expected: Challenge) -> Result<OwnedFd, TransportError> {
    let stranger = || {
        TransportError::unusable(format!(
            "process {pid} here is not the producer, which has exited, or is on another host or in \
             another pid namespace"
        ))
    };
    let explain = |cause: io::Error| match cause.raw_os_error() {
        Some(libc::EPERM) => permission::denied(welcome.uid),
        Some(libc::ESRCH | libc::EFAULT | libc::EINVAL | libc::ENOENT) => stranger(),
        _ => TransportError::failed(format!("cannot reach the producer's process: {cause}")),
    };
    let pidfd = pidfd_open(pid, PidfdFlags::empty()).map_err(|cause| explain(cause.into()))?;
    let mut found = Challenge::default();
    remote::peek(pid, welcome.proof_address, &mut found).map_err(explain)?;
    (found == expected).then_some(pidfd).ok_or_else(stranger)
}

pub(crate) fn exited() -> TransportError {
    TransportError::failed("the producer's process has exited")
}
