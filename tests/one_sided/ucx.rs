//! Each module runs with its own `UCX_TLS`.

use serde_json::json;

use crate::rig::Fabric;

fn fabric(allow_emulation: bool, tokens: u32, restarts: u64) -> Fabric {
    Fabric { name: "ucx", options: json!({ "allow_emulation": allow_emulation }), tokens, restarts }
}

/// `UCX_TLS=cma,tcp`.
mod cma {
    use std::os::unix::fs::symlink;
    use std::path::Path;
    use std::process::Command;

    use kvferry::model::Arrangement;

    use super::fabric;
    use crate::command::{Outcome, assert_mentions, kvferry};
    use crate::handoffs::bench;
    use crate::rig::{Instance, Remote};

    crate::handoffs::cases!(fabric(false, 250, 100));

    #[test]
    fn a_peer_without_the_fast_lane_is_a_counted_fallback_or_a_refusal() {
        let (ours, theirs) = (fabric(false, 250, 0), fabric(true, 250, 0));
        let mut producer =
            Remote::start_with(&theirs.settings_with_tcp_behind(), 250, &[("UCX_TLS", "tcp")]);
        let start = |settings| Instance::start(&settings, Arrangement::default(), ours.tokens);

        let lenient = start(ours.settings_with_tcp_behind());
        lenient.pull(&producer.offer(1), 1, "tcp");
        assert_eq!(lenient.fallbacks_from("ucx"), 1);

        let strict = start(ours.settings());
        strict.begin_pull(&producer.offer(2));
        let refusal = strict.outcomes().remove(0).unwrap_err();
        assert!(refusal.to_string().contains("emulated"), "{refusal}");
    }

    #[test]
    fn the_library_in_nixls_wheel_is_found_with_no_config_and_moves_a_cache() {
        let setup = concat!(env!("CARGO_MANIFEST_DIR"), "/transports/ucx/tests/setup-nixl");
        for cuda in ["12", "13"] {
            let packages = Command::new(setup).arg(cuda).succeeds();
            let packages = Path::new(packages.trim());
            let without_ucx = |command: &mut Command| {
                for name in ["LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV"] {
                    command.env_remove(name);
                }
            };

            let (mut bench, folder) = bench(&fabric(false, 250, 0).settings(), 250);
            without_ucx(&mut bench);
            assert_mentions(&bench.fails(), &["cannot load UCX", "pip install nixl"]);
            let report = bench.arg("--rounds=1").env("PYTHONPATH", packages).json();
            assert!(report["transport"] == "ucx" && report["verified"] == true, "{report}");

            // A loaded extension gives its folder away, as this copy of the executable does.
            let installed = tempfile::tempdir_in(packages).unwrap();
            let executable = installed.path().join("kvferry");
            Command::new("cp").arg(kvferry(&[]).get_program()).arg(&executable).succeeds();
            let mut doctor = Command::new(executable);
            without_ucx(doctor.args(["doctor", "--config", "kvferry.json"]).current_dir(&folder));
            assert_mentions(&doctor.succeeds(), &[&format!("nixl_cu{cuda}.libs/libucp-")]);

            // As on a node with RDMA, where the wheel's libraries meet the system's.
            let (rdma_core, loader_path) =
                (folder.path(), std::env::var_os("LD_LIBRARY_PATH").unwrap());
            for name in ["libefa.so.1", "libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200"]
            {
                let mut files = std::env::split_paths(&loader_path).map(|it| it.join(name));
                symlink(files.find(|it| it.exists()).unwrap(), rdma_core.join(name)).unwrap();
            }
            doctor.env("LD_LIBRARY_PATH", rdma_core).succeeds();
        }
    }
}

/// `UCX_TLS=tcp`.
mod tcp {
    crate::handoffs::cases!(super::fabric(true, 250, 20));
}

/// `UCX_TLS=rc_verbs,ud_verbs`, in the guest.
mod rc {
    crate::handoffs::cases!(
        super::fabric(false, 32, 2);
        a_consumer_survives_producers_that_die_and_come_back
        a_cache_that_is_remapped_between_two_pulls_is_read_anew
    );
}
