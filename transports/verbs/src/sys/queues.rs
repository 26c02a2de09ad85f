//! The queue pairs to one peer, with their completion queue and its channel.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::bindings::*;
use super::{Access, Domain, Handle, check};
use crate::pack::Chain;

/// Marks the last request of a chain. The rest of an id is its queue pair's index.
const ENDS_CHAIN: u64 = 1 << 32;

/// What one queue pair holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depth {
    pub requests: usize,
    /// In each request.
    pub segments: usize,
}

impl Depth {
    /// For a queue pair that posts nothing.
    pub const UNUSED: Self = Self { requests: 1, segments: 1 };
}

/// How to reach a peer's port.
pub(crate) struct PeerPath {
    pub port: u8,
    pub pkey_index: u16,
    pub lid: u16,
    /// The local address's index and the peer's address, where packets need them.
    pub global: Option<(u8, Ipv6Addr)>,
    pub mtu_bytes: u32,
    pub service_level: u8,
    pub traffic_class: u8,
    pub ack_timeout_exponent: u8,
    pub retries: u8,
    /// How many reads the peer can have under way on a queue pair.
    pub responder_reads: u8,
    /// The number of the first packet, in both directions.
    pub first_packet: u32,
}

/// A request has ended. Only the last of a chain reports success.
pub(crate) struct Completion {
    pub pair: usize,
    pub ends_chain: bool,
    status: ibv_wc_status,
}

impl Completion {
    pub fn succeeded(&self) -> bool {
        self.status == IBV_WC_SUCCESS
    }

    /// Whether the peer or the network failed, as against a key or an address being refused.
    pub fn may_pass(&self) -> bool {
        !matches!(self.status, IBV_WC_LOC_PROT_ERR | IBV_WC_REM_ACCESS_ERR)
    }
}

pub(crate) struct Queues {
    pairs: Vec<Handle<ibv_qp>>,
    depth: Depth,
    completions: CompletionQueue,
}

struct CompletionQueue {
    queue: Handle<ibv_cq>,
    channel: Channel,
}

struct Channel {
    handle: Handle<ibv_comp_channel>,
    domain: Arc<Domain>,
}

impl Queues {
    /// Creates `count` queue pairs, each as near to `wanted` as the device allows.
    pub fn new(domain: &Arc<Domain>, count: usize, wanted: Depth) -> io::Result<Self> {
        let limits = &domain.device.attributes;
        let at_most = |wanted: usize, limit: libc::c_int| wanted.min(limit as usize).max(1);
        let depth = Depth {
            // After an error every request completes, signalled or not.
            requests: at_most(wanted.requests, limits.max_qp_wr.min(limits.max_cqe / count as i32)),
            segments: at_most(wanted.segments, limits.max_sge.min(limits.max_sge_rd)),
        };
        let completions = CompletionQueue::new(Channel::new(domain)?, count * depth.requests)?;
        let mut this = Self { pairs: Vec::new(), depth, completions };
        while this.pairs.len() < count {
            match this.create_pair() {
                Ok(pair) => this.pairs.push(pair),
                // A device's limit is its best case, which a reliable queue pair may fall short of.
                Err(cause)
                    if cause.raw_os_error() == Some(libc::EINVAL) && this.depth.segments > 1 =>
                {
                    this.depth.segments /= 2;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(this)
    }

    fn create_pair(&self) -> io::Result<Handle<ibv_qp>> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: self.completions.queue.get(),
            recv_cq: self.completions.queue.get(),
            cap: ibv_qp_cap {
                max_send_wr: self.depth.requests as u32,
                max_send_sge: self.depth.segments as u32,
                max_recv_wr: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue outlive the queue pair.
        Handle::new(unsafe {
            self.api().ibv_create_qp(self.domain().handle.get(), &mut attributes)
        })
    }

    fn domain(&self) -> &Domain {
        &self.completions.channel.domain
    }

    fn api(&self) -> &Ibverbs {
        &self.domain().device.library.0
    }

    /// The calls that the header has inline, and the library therefore does not export.
    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table is not written after that.
        unsafe { &(*self.domain().device.context.get()).ops }
    }

    pub fn depth(&self) -> Depth {
        self.depth
    }

    pub fn numbers(&self) -> Vec<u32> {
        // SAFETY: the queue pairs are live, and their numbers never change.
        self.pairs.iter().map(|pair| unsafe { (*pair.get()).qp_num }).collect()
    }

    /// Joins each queue pair to the peer's of the same index. On RoCE this waits for ARP.
    pub fn connect(&self, path: &PeerPath, numbers: &[u32], access: Access) -> io::Result<()> {
        let limits = &self.domain().device;
        let mut attributes = ibv_qp_attr {
            port_num: path.port,
            pkey_index: path.pkey_index,
            qp_access_flags: if access == Access::RemoteRead { IBV_ACCESS_REMOTE_READ } else { 0 },
            ah_attr: address_vector(path),
            path_mtu: (path.mtu_bytes / 128).ilog2(),
            rq_psn: path.first_packet,
            sq_psn: path.first_packet,
            max_dest_rd_atomic: limits.responder_reads(),
            max_rd_atomic: limits.attributes.max_qp_init_rd_atom.min(path.responder_reads.into())
                as u8,
            timeout: path.ack_timeout_exponent,
            retry_cnt: path.retries,
            ..Default::default()
        };
        let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let receiving = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        for (pair, &number) in self.pairs.iter().zip(numbers) {
            attributes.dest_qp_num = number;
            self.modify(pair, IBV_QPS_INIT, attributes, initial)?;
            self.modify(pair, IBV_QPS_RTR, attributes, receiving)?;
            self.modify(pair, IBV_QPS_RTS, attributes, sending)?;
        }
        Ok(())
    }

    fn modify(
        &self,
        pair: &Handle<ibv_qp>,
        qp_state: ibv_qp_state,
        attributes: ibv_qp_attr,
        fields: ibv_qp_attr_mask,
    ) -> io::Result<()> {
        let mut attributes = ibv_qp_attr { qp_state, ..attributes };
        let fields = (fields | IBV_QP_STATE) as libc::c_int;
        // SAFETY: the queue pair is live, and the attributes hold no pointer.
        check(unsafe { self.api().ibv_modify_qp(pair.get(), &mut attributes, fields) })
    }

    /// Posts a chain of reads with one doorbell and one completion. The device checks every address
    /// against its key. After an error, part of the chain may have been posted.
    pub fn post(&self, pair: usize, chain: &mut Chain) -> io::Result<()> {
        let mut requests = [ibv_send_wr::default(); Chain::MAX_REQUESTS];
        let (first, mut segments) = (requests.as_mut_ptr(), chain.segments.as_mut_slice());
        for (index, read) in chain.requests.iter().enumerate().take(Chain::MAX_REQUESTS) {
            let own;
            (own, segments) = segments.split_at_mut(read.segments);
            let mut request = ibv_send_wr {
                wr_id: pair as u64,
                next: first.wrapping_add(index + 1),
                sg_list: own.as_mut_ptr(),
                num_sge: own.len() as libc::c_int,
                opcode: IBV_WR_RDMA_READ,
                ..Default::default()
            };
            request.wr.rdma.remote_addr = read.source.address;
            request.wr.rdma.rkey = read.source.key;
            if index + 1 == chain.requests.len().min(Chain::MAX_REQUESTS) {
                request.next = null_mut();
                request.wr_id |= ENDS_CHAIN;
                request.send_flags = IBV_SEND_SIGNALED;
            }
            // SAFETY: `index` is within the array.
            unsafe { first.add(index).write(request) };
        }
        let post_send = self.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the list and its segments are valid for the call, which copies them.
        check(unsafe { post_send(self.pairs[pair].get(), first, &mut null_mut()) })
    }

    /// Appends the completions that are ready, or some of them.
    pub fn poll(&self, into: &mut Vec<Completion>) -> io::Result<()> {
        let mut entries = [ibv_wc::default(); 16];
        let poll_cq = self.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let queue = self.completions.queue.get();
        // SAFETY: the array has room for as many entries as are asked for.
        let count = unsafe { poll_cq(queue, entries.len() as libc::c_int, entries.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("the queue broke"))?;
        into.extend(entries[..count].iter().map(|entry| Completion {
            pair: (entry.wr_id % ENDS_CHAIN) as usize,
            ends_chain: entry.wr_id & ENDS_CHAIN != 0,
            status: entry.status,
        }));
        Ok(())
    }

    /// What went wrong, in the library's words.
    pub fn describe(&self, completion: &Completion) -> String {
        // SAFETY: every status, known or not, has a static string.
        let text = unsafe { CStr::from_ptr(self.api().ibv_wc_status_str(completion.status)) };
        text.to_string_lossy().into_owned()
    }

    /// Becomes readable at the first completion after [`arm`](Self::arm).
    pub fn channel(&self) -> io::Result<AsyncFd<OwnedFd>> {
        // SAFETY: the channel is open while it is duplicated, and the result owns the duplicate.
        unsafe {
            let fd = BorrowedFd::borrow_raw(self.completions.channel.fd()).try_clone_to_owned()?;
            Ok(AsyncFd::register_with_interest(fd, Interest::READABLE)?)
        }
    }

    /// Empties the channel and asks for its next event. Poll once more before sleeping on it.
    pub fn arm(&self) -> io::Result<()> {
        let (queue, channel) =
            (self.completions.queue.get(), self.completions.channel.handle.get());
        let notify = self.operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the channel does not block and has this one queue. Each event is acknowledged.
        unsafe {
            while self.api().ibv_get_cq_event(channel, &mut null_mut(), &mut null_mut()) == 0 {
                self.api().ibv_ack_cq_events(queue, 1);
            }
            check(notify(queue, 0))
        }
    }

    /// Moves every queue pair to the error state, in which the device flushes its requests.
    pub fn flush(&self) -> io::Result<()> {
        let fail = |pair| self.modify(pair, IBV_QPS_ERR, ibv_qp_attr::default(), 0);
        self.pairs.iter().map(fail).fold(Ok(()), Result::and)
    }

    /// Destroys the queue pairs. If that succeeds, none of their requests writes memory again.
    pub fn destroy(&mut self) -> io::Result<()> {
        let pairs = std::mem::take(&mut self.pairs);
        // SAFETY: each queue pair is live, and is forgotten here.
        let destroy = |pair: Handle<_>| check(unsafe { self.api().ibv_destroy_qp(pair.get()) });
        pairs.into_iter().map(destroy).fold(Ok(()), Result::and)
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if let Err(cause) = self.destroy() {
            tracing::warn!(%cause, "cannot destroy a queue pair");
        }
    }
}

fn address_vector(path: &PeerPath) -> ibv_ah_attr {
    let grh = path.global.map(|(sgid_index, peer)| ibv_global_route {
        dgid: ibv_gid { raw: peer.octets() },
        // With no label, the kernel derives one from the queue pairs, which spreads them over paths.
        flow_label: 0,
        sgid_index,
        hop_limit: u8::MAX,
        traffic_class: path.traffic_class,
    });
    ibv_ah_attr {
        is_global: grh.is_some().into(),
        grh: grh.unwrap_or_default(),
        dlid: path.lid,
        sl: path.service_level,
        port_num: path.port,
        ..Default::default()
    }
}

impl CompletionQueue {
    fn new(channel: Channel, entries: usize) -> io::Result<Self> {
        let device = &channel.domain.device;
        let (context, entries) = (device.context.get(), entries as libc::c_int);
        // SAFETY: the context and the channel outlive the queue.
        let queue = Handle::new(unsafe {
            device.library.0.ibv_create_cq(context, entries, null_mut(), channel.handle.get(), 0)
        })?;
        Ok(Self { queue, channel })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its events were acknowledged. If a queue pair still uses it, the call refuses.
        unsafe { self.channel.domain.device.library.0.ibv_destroy_cq(self.queue.get()) };
    }
}

impl Channel {
    fn new(domain: &Arc<Domain>) -> io::Result<Self> {
        let (api, context) = (&domain.device.library.0, domain.device.context.get());
        // SAFETY: the context outlives the channel.
        let handle = Handle::new(unsafe { api.ibv_create_comp_channel(context) })?;
        let this = Self { handle, domain: domain.clone() };
        // SAFETY: the descriptor is the channel's own.
        if unsafe { libc::fcntl(this.fd(), libc::F_SETFL, libc::O_NONBLOCK) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(this)
    }

    fn fd(&self) -> RawFd {
        // SAFETY: the channel is live, and its descriptor never changes.
        unsafe { (*self.handle.get()).fd }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel is live. If a queue still uses it, the call refuses.
        unsafe { self.domain.device.library.0.ibv_destroy_comp_channel(self.handle.get()) };
    }
}
