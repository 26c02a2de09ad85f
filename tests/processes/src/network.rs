//! Network namespaces around a bridge, and filters that drop, reject or forward their packets.
//!
//! A namespace lasts as long as a process that this one feeds, so nothing is left behind and nothing
//! touches the machine's own network. This needs root, iproute2 and nftables.

use std::ffi::OsStr;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "sh", "-c", "ip link set lo up && echo && exec cat"]);
        let mut keeper = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let entered = keeper.stdout.take().unwrap().read_exact(&mut [0]);
        entered.expect("a network namespace needs root and iproute2");
        Self(keeper)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--mount", "--wd", "--target", &self.0.id().to_string()]);
        command.arg(program);
        command
    }

    fn run(&self, script: &str) {
        let output = self.command("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}

/// A bridge that reaches nothing but its sites.
pub struct Network {
    hub: Namespace,
    sites: u8,
}

impl Default for Network {
    fn default() -> Self {
        let hub = Namespace::new();
        hub.run("ip link add name hub up type bridge");
        Self { hub, sites: 0 }
    }
}

impl Network {
    /// Adds a host.
    pub fn site(&mut self) -> Arc<Site> {
        self.sites += 1;
        let (namespace, number) = (Namespace::new(), self.sites);
        let (pid, address) = (namespace.0.id(), Ipv4Addr::new(192, 0, 2, number).into());
        self.hub.run(&format!(
            "ip link add name port{number} master hub up type veth peer name eth0 netns {pid}"
        ));
        namespace.run(&format!(
            "ip address add {address}/24 dev eth0
             ip link set eth0 up
             nft 'add table ip faults'
             nft 'add chain ip faults in {{ type filter hook input priority 0; }}'"
        ));
        Arc::new(Site { namespace, address })
    }
}

/// One host of a [`Network`].
pub struct Site {
    namespace: Namespace,
    address: IpAddr,
}

impl Site {
    /// Its address on the bridge.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.namespace.command(program)
    }

    /// Runs a shell script there. Only its processes see what that mounts.
    pub fn run(&self, script: &str) {
        self.namespace.run(script);
    }

    /// Joins it to `other` by a cable that leads nowhere else, and is `railNUMBER` at both ends.
    /// Returns the two addresses. Each end sends at `megabits` a second.
    pub fn cable(&self, other: &Self, number: u8, megabits: u32) -> [IpAddr; 2] {
        let (name, pid) = (format!("rail{number}"), other.namespace.0.id());
        self.run(&format!("ip link add name {name} type veth peer name {name} netns {pid}"));
        [(self, 1), (other, 2)].map(|(site, end)| {
            let address = Ipv4Addr::new(198, 18, number, end);
            site.run(&format!(
                "ip address add {address}/24 dev {name}
                 tc qdisc add dev {name} root tbf rate {megabits}mbit burst 256kb latency 20ms
                 ip link set {name} up"
            ));
            address.into()
        })
    }

    /// The bytes that have arrived on one of its devices.
    pub fn received_bytes(&self, device: &str) -> u64 {
        let output =
            self.command("ip").args(["-j", "-s", "link", "show", device]).output().unwrap();
        let links: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    }

    /// Gives it a boot id of its own, so that its processes take every other site for another
    /// machine. Otherwise they can tell that they share a kernel.
    pub fn pose_as_another_machine(&self) {
        self.namespace.run(
            "id=$(mktemp)
             cat /proc/sys/kernel/random/uuid >$id
             mount --bind $id /proc/sys/kernel/random/boot_id
             rm $id",
        );
    }

    /// Loses every packet from `sender`.
    pub fn ignore(&self, sender: &Self) {
        self.drop_packets(&format!("ip saddr {}", sender.address));
    }

    /// Loses every packet that arrives from or for these TCP ports.
    pub fn ignore_ports(&self, ports: &RangeInclusive<u16>) {
        for end in ["sport", "dport"] {
            self.drop_packets(&format!("iif eth0 tcp {end} {}-{}", ports.start(), ports.end()));
        }
    }

    /// Answers connections to these TCP ports with a reset.
    pub fn reject_ports(&self, ports: &RangeInclusive<u16>) {
        let (first, last) = (ports.start(), ports.end());
        self.namespace.run(&format!(
            "nft add rule ip faults in iif eth0 tcp dport {first}-{last} reject with tcp reset"
        ));
    }

    /// From now on loses every packet from elsewhere, but those from `sender` to these TCP ports.
    pub fn admit_only(&self, sender: &Self, ports: &RangeInclusive<u16>) {
        let (sender, first, last) = (sender.address, ports.start(), ports.end());
        self.namespace.run(&format!(
            "nft 'add chain ip faults wall {{ type filter hook input priority 0; policy drop; }}'
             nft add rule ip faults wall iif lo accept
             nft add rule ip faults wall ip saddr {sender} tcp dport {first}-{last} accept"
        ));
    }

    /// Shows these TCP ports of `target` as its own, `shift` higher, to all but `target` itself.
    pub fn forward(&self, target: &Self, ports: &RangeInclusive<u16>, shift: u16) {
        let (own, target) = (self.address, target.address);
        self.namespace.run(&format!(
            "echo 1 >/proc/sys/net/ipv4/ip_forward
             nft 'add chain ip faults arriving {{ type nat hook prerouting priority -100; }}'
             nft 'add chain ip faults leaving {{ type nat hook postrouting priority 100; }}'
             nft add rule ip faults leaving ip daddr {target} snat to {own}"
        ));
        for port in ports.clone() {
            let matching = format!("ip saddr != {target} tcp dport {}", port + shift);
            self.namespace.run(&format!(
                "nft add rule ip faults arriving {matching} dnat to {target}:{port}"
            ));
        }
    }

    /// Undoes the ignoring and the rejecting.
    pub fn mend(&self) {
        self.namespace.run("nft flush chain ip faults in");
    }

    fn drop_packets(&self, matching: &str) {
        self.namespace.run(&format!("nft add rule ip faults in {matching} drop"));
    }
}
