//! What UCX can use, and what it chose. It tells both only as text.

use std::fmt;

use kvferry_engine::transport::TransportError;

/// One of UCX's transports on one device, such as `rc_mlx5/mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lane {
    pub transport: String,
    pub device: String,
}

impl Lane {
    pub fn parse(word: &str) -> Option<Self> {
        let (transport, device) = word.split_once('/')?;
        let named = transport.starts_with(|first: char| first.is_ascii_lowercase());
        named.then(|| Self { transport: transport.into(), device: device.into() })
    }

    /// The resources that `ucp_context_print_info` lists.
    pub fn all_in(context_info: &str) -> Vec<Self> {
        let resources = context_info.lines().filter(|line| line.contains(" resource "));
        resources.filter_map(|line| line.split_whitespace().find_map(Self::parse)).collect()
    }

    pub fn has(lanes: &[Self], transport: &str) -> bool {
        lanes.iter().any(|lane| lane.transport == transport)
    }

    /// Their transports, each once.
    pub fn transports(lanes: &[Self]) -> Vec<&str> {
        let mut names: Vec<_> = lanes.iter().map(|lane| lane.transport.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Whether it is on an RDMA card, whose ports UCX names like `mlx5_0:1`.
    pub fn is_rdma(&self) -> bool {
        self.transport != "tcp" && self.device.contains(':')
    }

    /// Whether it reads another process's own memory with no help from that process.
    pub fn reads_peers(&self) -> bool {
        self.ends_by_itself() || self.transport == "srd"
    }

    /// Whether a get ends in bounded time whatever the peer does: it is a copy that this machine
    /// makes, or a request that the card gives up after its retries.
    fn ends_by_itself(&self) -> bool {
        let name = self.transport.as_str();
        ["cma", "knem", "xpmem", "cuda_ipc", "rc_verbs", "rc_mlx5", "dc_mlx5"].contains(&name)
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// How UCX carried out some gets. An endpoint's own list of lanes would not do: it has `cuda_ipc`
/// even when gets go over the `tcp` beside it.
#[derive(Debug, Default)]
pub(crate) struct Choice {
    lanes: Vec<Lane>,
    emulated: bool,
    impossible: bool,
}

impl Choice {
    /// Adds a get, from what `ucp_request_query` says of it.
    pub fn add(&mut self, description: &str) {
        // Before the length stands the memory, which can look like a lane: `cuda/GPU0`.
        let protocol = description.split_once(" length ").map_or("", |(_, protocol)| protocol);
        self.impossible |= protocol.contains("stub protocol");
        self.emulated |= protocol.contains("emulation");
        for lane in protocol.split([' ', ',']).filter_map(Lane::parse) {
            self.emulated |= lane.transport == "tcp";
            if !self.lanes.contains(&lane) {
                self.lanes.push(lane);
            }
        }
    }

    /// The peer's CPU answered, one message at a time.
    pub fn is_emulated(&self) -> bool {
        self.emulated
    }

    /// UCX mapped the peer's GPU memory into this process.
    pub fn maps_peer(&self) -> bool {
        Lane::has(&self.lanes, "cuda_ipc")
    }

    /// UCX found no protocol, as when emulation is all that there is and has been switched off.
    pub fn is_impossible(&self) -> bool {
        self.impossible
    }

    /// Whether such gets may write the caller's blocks, given that none can be stopped.
    pub fn ends_by_itself(&self) -> bool {
        !self.emulated && !self.lanes.is_empty() && self.lanes.iter().all(Lane::ends_by_itself)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lanes: Vec<_> = self.lanes.iter().map(Lane::to_string).collect();
        let lanes = if lanes.is_empty() { "an unnamed lane".into() } else { lanes.join("+") };
        write!(f, "{}{lanes}", if self.emulated { "emulated over " } else { "" })
    }
}

pub(crate) fn emulation_refused(what_was_found: &str) -> TransportError {
    TransportError::Unusable(format!(
        "{what_was_found}, so gets would be emulated, which is slower than the `tcp` transport; \
         check UCX_TLS and UCX_NET_DEVICES, or for host memory set `allow_emulation`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_get_is_judged_by_the_protocol_that_carried_it() {
        let judge = |protocol: &str| {
            let mut choice = Choice::default();
            choice
                .add(&format!("{{cpml|proto}} get into cuda/GPU0 length 256 {protocol} 1.4 MB/s"));
            (choice.to_string(), choice.ends_by_itself())
        };
        for (protocol, path, direct) in [
            ("zero-copy cma/memory", "cma/memory", true),
            ("zero-copy cuda_ipc/cuda", "cuda_ipc/cuda", true),
            (
                "zero-copy 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1",
                "rc_mlx5/mlx5_0:1+rc_mlx5/mlx5_1:1",
                true,
            ),
            ("software emulation rc_verbs/rxe0:1", "emulated over rc_verbs/rxe0:1", false),
            ("zero-copy tcp/eth0", "emulated over tcp/eth0", false),
            ("zero-copy srd/rdmap0:1", "srd/rdmap0:1", false),
            ("something new", "an unnamed lane", false),
        ] {
            assert_eq!(judge(protocol), (path.into(), direct));
        }
    }
}
