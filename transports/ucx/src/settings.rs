//! Where kvferry departs from UCX's defaults. A `UCX_*` variable that is set wins, but for one.

use crate::lane::Lane;

/// A name without its `UCX_`, and a value.
pub(crate) type Setting = (&'static str, String);

/// With a registration cache, unmapping leaves a region pinned and its keys valid.
pub(crate) fn always() -> Vec<Setting> {
    vec![("RCACHE_ENABLE", "n".into())]
}

pub(crate) struct Machine<'a> {
    pub version: [u32; 3],
    pub lanes: &'a [Lane],
    /// The one that has the engine's address, unless that is a wildcard.
    pub interface: Option<String>,
    pub is_set: &'a dyn Fn(&str) -> bool,
}

impl Machine<'_> {
    /// UCX warns of a setting for a transport that it lacks, so each is made only where it applies.
    pub fn settings(&self, allow_emulation: bool) -> Vec<Setting> {
        let has = |transport: &str| self.lanes.iter().any(|lane| lane.transport == transport);
        // UCX's tcp ports take requests from anyone, so none is opened unless it was asked for.
        let tcp = has("tcp") && (allow_emulation || (self.is_set)("TLS"));
        let devices = self.devices();
        let mm_errors = !(self.is_set)("MM_ERROR_HANDLING");
        let defaults = [
            (has("tcp") && !tcp, "TLS", "^tcp"),
            (tcp && self.interface.is_some(), "NET_DEVICES", &devices),
            (tcp, "TCP_CONN_NB", "y"),
            // Endpoints that survive a peer's death shun these three otherwise.
            (has("cma"), "CMA_MEMORY_INVALIDATE", "y"),
            (has("posix") && mm_errors, "POSIX_ERROR_HANDLING", "y"),
            (has("sysv") && mm_errors, "SYSV_ERROR_HANDLING", "y"),
            // A card answers a short get through host memory otherwise, which for a GPU is emulated.
            (has("rc_verbs"), "RC_VERBS_TX_INLINE_RESP", "0"),
            (has("rc_mlx5"), "RC_MLX5_TX_INLINE_RESP", "0"),
            (has("dc_mlx5"), "DC_MLX5_TX_INLINE_RESP", "0"),
            // Off where there is no NVLink, which leaves emulation.
            (has("cuda_ipc"), "CUDA_IPC_ENABLE_GET_ZCOPY", "on"),
            (!allow_emulation && self.version >= [1, 22, 0], "PROTO_EMULATION_ENABLE", "n"),
        ];
        let chosen =
            defaults.into_iter().filter(|&(applies, key, _)| applies && !(self.is_set)(key));
        always().into_iter().chain(chosen.map(|(_, key, value)| (key, value.into()))).collect()
    }

    /// Every RDMA port, and no interface but the engine's.
    fn devices(&self) -> String {
        let ports = self.lanes.iter().filter(|lane| lane.transport != "tcp");
        let ports = ports.map(|lane| lane.device.as_str()).filter(|device| device.contains(':'));
        let mut devices: Vec<_> = ports.chain(self.interface.as_deref()).collect();
        devices.sort_unstable();
        devices.dedup();
        devices.join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(set: &[&str], allow_emulation: bool) -> Vec<String> {
        let lanes = "tcp/lo tcp/eth0 ud_verbs/mlx5_0:1 ud_mlx5/mlx5_0:1 cuda_ipc/cuda";
        let lanes: Vec<_> = lanes.split(' ').filter_map(Lane::parse).collect();
        let (interface, is_set) = (Some("eth0".into()), &|key: &str| set.contains(&key));
        let machine = Machine { version: [1, 20, 1], lanes: &lanes, interface, is_set };
        machine.settings(allow_emulation).iter().map(|(key, to)| format!("{key}={to}")).collect()
    }

    #[test]
    fn tcp_is_off_unless_asked_for_and_then_keeps_to_the_engines_interface() {
        let (cache, gets) = ("RCACHE_ENABLE=n", "CUDA_IPC_ENABLE_GET_ZCOPY=on");
        assert_eq!(settings(&[], false), [cache, "TLS=^tcp", gets]);
        let with_tcp = [cache, "NET_DEVICES=eth0,mlx5_0:1", "TCP_CONN_NB=y", gets];
        assert_eq!(settings(&[], true), with_tcp);
        assert_eq!(settings(&["TLS"], false), with_tcp);
    }

    #[test]
    fn the_users_variables_win_but_keys_always_die() {
        let set =
            ["TLS", "NET_DEVICES", "TCP_CONN_NB", "CUDA_IPC_ENABLE_GET_ZCOPY", "RCACHE_ENABLE"];
        assert_eq!(settings(&set, true), ["RCACHE_ENABLE=n"]);
    }
}
