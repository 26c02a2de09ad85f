//! Where kvferry departs from UCX's defaults. A `UCX_*` variable that is set wins, but for one.

use std::ops::RangeInclusive;

use crate::lane::Lane;

/// A name without its `UCX_`, and a value.
pub(crate) type Setting = (&'static str, String);

pub(crate) const PORT_RANGE: &str = "TCP_PORT_RANGE";

/// With a registration cache, unmapping leaves a region pinned and its keys valid.
pub(crate) fn always() -> Vec<Setting> {
    vec![("RCACHE_ENABLE", "n".into())]
}

pub(crate) struct Machine<'a> {
    pub version: [u32; 3],
    pub lanes: &'a [Lane],
    /// The one that has the engine's address, unless that is a wildcard.
    pub interface: Option<String>,
    /// Those that it may listen on, unless any will do.
    pub ports: Option<RangeInclusive<u16>>,
    pub is_set: &'a dyn Fn(&str) -> bool,
}

impl Machine<'_> {
    /// UCX's tcp ports take requests from anyone, so none is opened unless it was asked for.
    pub fn uses_tcp(&self, allow_emulation: bool) -> bool {
        Lane::has(self.lanes, "tcp") && (allow_emulation || (self.is_set)("TLS"))
    }

    /// UCX warns of a setting for a transport that it lacks, so each is made only where it applies.
    pub fn settings(&self, allow_emulation: bool) -> Vec<Setting> {
        let has = |transport: &str| Lane::has(self.lanes, transport);
        let (rdma, from_1_21) = (self.lanes.iter().any(Lane::is_rdma), self.version >= [1, 21, 0]);
        let tcp = self.uses_tcp(allow_emulation);
        let devices = self.devices();
        let ports = self.ports.as_ref().map(|it| format!("{}-{}", it.start(), it.end()));
        let mm_errors = !(self.is_set)("MM_ERROR_HANDLING");
        let defaults = [
            (has("tcp") && !tcp, "TLS", "^tcp"),
            (tcp && self.interface.is_some(), "NET_DEVICES", &devices),
            (tcp && ports.is_some(), PORT_RANGE, ports.as_deref().unwrap_or_default()),
            (tcp, "TCP_CONN_NB", "y"),
            // Endpoints that survive a peer's death shun these three otherwise.
            (has("cma"), "CMA_MEMORY_INVALIDATE", "y"),
            (has("posix") && mm_errors, "POSIX_ERROR_HANDLING", "y"),
            (has("sysv") && mm_errors, "SYSV_ERROR_HANDLING", "y"),
            // A card answers a short get through host memory otherwise, which for a GPU is emulated.
            (has("rc_verbs"), "RC_VERBS_TX_INLINE_RESP", "0"),
            (has("rc_mlx5"), "RC_MLX5_TX_INLINE_RESP", "0"),
            (has("dc_mlx5"), "DC_MLX5_TX_INLINE_RESP", "0"),
            // A get's bytes are trusted only once it has ended, so their order does not matter.
            (rdma, "IB_PCI_RELAXED_ORDERING", "try"),
            // A GPU's memory is registered with its nearest cards only, and a get takes two.
            (rdma, "MAX_RMA_RAILS", "2"),
            (rdma && from_1_21, "MAX_HCA_PER_GPU", "auto"),
            // Off where there is no NVLink, which leaves emulation.
            (has("cuda_ipc"), "CUDA_IPC_ENABLE_GET_ZCOPY", "on"),
            (!allow_emulation && from_1_21, "PROTO_EMULATION_ENABLE", "n"),
        ];
        let chosen =
            defaults.into_iter().filter(|&(applies, key, _)| applies && !(self.is_set)(key));
        always().into_iter().chain(chosen.map(|(_, key, value)| (key, value.into()))).collect()
    }

    /// Every RDMA port, and no interface but the engine's.
    fn devices(&self) -> String {
        let ports = self.lanes.iter().filter(|lane| lane.is_rdma()).map(|lane| &*lane.device);
        let mut devices: Vec<_> = ports.chain(self.interface.as_deref()).collect();
        devices.sort_unstable();
        devices.dedup();
        devices.join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WITH_A_CARD: &str = "tcp/lo tcp/eth0 ud_verbs/mlx5_0:1 ud_mlx5/mlx5_0:1 cuda_ipc/cuda";
    const CACHE: &str = "RCACHE_ENABLE=n";
    const ORDERING: &str = "IB_PCI_RELAXED_ORDERING=try";
    const RAILS: &str = "MAX_RMA_RAILS=2";

    fn settings(minor: u32, lanes: &str, set: &[&str], allow_emulation: bool) -> Vec<String> {
        let lanes: Vec<_> = lanes.split(' ').filter_map(Lane::parse).collect();
        let (interface, is_set) = (Some("eth0".into()), &|key: &str| set.contains(&key));
        let machine =
            Machine { version: [1, minor, 0], lanes: &lanes, interface, ports: None, is_set };
        machine.settings(allow_emulation).iter().map(|(key, to)| format!("{key}={to}")).collect()
    }

    #[test]
    fn tcp_is_off_unless_asked_for_and_then_keeps_to_the_engines_interface() {
        let settings = |set, allow_emulation| settings(20, WITH_A_CARD, set, allow_emulation);
        let gets = "CUDA_IPC_ENABLE_GET_ZCOPY=on";
        assert_eq!(settings(&[], false), [CACHE, "TLS=^tcp", ORDERING, RAILS, gets]);
        let with_tcp = [CACHE, "NET_DEVICES=eth0,mlx5_0:1", "TCP_CONN_NB=y", ORDERING, RAILS, gets];
        assert_eq!(settings(&[], true), with_tcp);
        assert_eq!(settings(&["TLS"], false), with_tcp);
    }

    #[test]
    fn a_setting_is_made_only_where_the_release_and_the_machine_have_it() {
        let (card, no_emulation) = ("ud_verbs/mlx5_0:1", "PROTO_EMULATION_ENABLE=n");
        assert_eq!(settings(20, card, &[], false), [CACHE, ORDERING, RAILS]);
        let all = [CACHE, ORDERING, RAILS, "MAX_HCA_PER_GPU=auto", no_emulation];
        assert_eq!(settings(21, card, &[], false), all);
        assert_eq!(settings(21, "tcp/eth0:1", &[], false), [CACHE, "TLS=^tcp", no_emulation]);
    }

    #[test]
    fn the_users_variables_win_but_keys_always_die() {
        let defaults = settings(22, WITH_A_CARD, &["TLS"], false);
        let keys = defaults.iter().filter_map(|setting| setting.split('=').next());
        let set: Vec<_> = keys.chain(["TLS"]).collect();
        assert_eq!(settings(22, WITH_A_CARD, &set, false), [CACHE]);
    }
}
