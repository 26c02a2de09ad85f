//! Looks at the disks and the peers that a config's offload stores name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use rustix::fs::{OFlags, statvfs};
use serde::Serialize;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::cli::options::each_store;
use crate::cli::output::{Report, escaped, size, table};
use crate::connectors::{ConnectorRegistry, DiskConfig, StoreFolder};
use crate::{Config, Error, transports};

#[derive(Default, Serialize)]
pub(super) struct Tiers {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    disks: Vec<Disk>,
    /// The addresses of each name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    peers: BTreeMap<String, Vec<SocketAddr>>,
}

#[derive(Serialize)]
struct Disk {
    path: String,
    exists: bool,
    writable: bool,
    /// Unknown if no file could be made.
    direct_io: Option<bool>,
    /// What is free, and what the store's files take already.
    room_bytes: Option<u64>,
}

impl Tiers {
    /// Fails for a disk that could never be used. What an instance survives is a warning.
    pub fn examine(&mut self, config: &Config, warnings: &mut Vec<String>) -> Result<(), Error> {
        let (_, members) =
            ConnectorRegistry::new(transports()).build_with_members(&config.stack())?;
        for disk in &members.disks {
            self.disks.push(Disk::examine(disk, config.engine.allow_fallback, warnings)?);
        }
        each_store(&mut config.connectors.clone(), &mut |options| {
            let names = options.get("peers").and_then(Value::as_array).into_iter().flatten();
            for name in names.filter_map(Value::as_str) {
                let found = name.trim().to_socket_addrs().inspect_err(|cause| {
                    warnings.push(format!("the peer {name} has no address now: {cause}"));
                });
                self.peers.insert(name.into(), found.into_iter().flatten().collect());
            }
        });
        Ok(())
    }
}

impl Disk {
    fn examine(
        DiskConfig { path, size: budget, .. }: &DiskConfig,
        allows_fallback: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let named = format!("`disk.path` is {path:?}");
        let wrong = |cause: &dyn std::fmt::Display| Error::config(format!("{named}, {cause}"));
        let whole = path::absolute(path).map_err(|cause| wrong(&cause))?;
        // A server makes the folder. This leaves that to it, so that it is the server's user's.
        let nearest = whole.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(&whole);
        if !nearest.is_dir() {
            return Err(wrong(&format!("but {nearest:?} is not a folder")));
        } else if let Err(cause) = whole.metadata()
            && [io::ErrorKind::InvalidFilename, io::ErrorKind::InvalidInput].contains(&cause.kind())
        {
            return Err(wrong(&format!("which cannot be a folder: {cause}")));
        }
        let probe = has_direct_io(nearest);
        match &probe {
            Ok(true) => {}
            Ok(false) if allows_fallback => warnings
                .push(format!("{named}, which has no direct I/O; the page cache will be used")),
            Ok(false) => {
                return Err(wrong(&"which has no direct I/O, and `allow_fallback` is off"));
            }
            Err(cause) => warnings.push(format!(
                "{named}, where this user cannot write, so nothing will be saved: {}",
                cause.kind()
            )),
        }
        let stored = StoreFolder::new(path).contents().map_or(0, |contents| contents.bytes);
        let room_bytes = (statvfs(nearest).ok().filter(|stats| stats.f_blocks > 0))
            .map(|stats| stats.f_bavail.saturating_mul(stats.f_frsize).saturating_add(stored));
        if let Some(room) = room_bytes.filter(|room| *room < budget.0) {
            warnings.push(format!(
                "`disk.size` is {budget}, but the drive has room for {}; the store will keep less",
                size(room)
            ));
        }
        let (exists, writable) = (nearest == whole, probe.is_ok());
        let path = path.display().to_string();
        Ok(Self { path, exists, writable, direct_io: probe.ok(), room_bytes })
    }
}

/// Fails if no file can be made there.
fn has_direct_io(folder: &Path) -> io::Result<bool> {
    let file = NamedTempFile::with_prefix_in("kvferry-doctor-", folder)?;
    let direct = OFlags::DIRECT.bits().cast_signed();
    Ok(File::options().write(true).custom_flags(direct).open(&file).is_ok())
}

impl Report for Tiers {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.disks.is_empty() && self.peers.is_empty() {
            return Ok(());
        }
        let disks = self.disks.iter().map(|disk| {
            let facts = [
                (!disk.exists).then(|| "will be made".into()),
                Some(if disk.writable { "writable" } else { "not writable" }.into()),
                disk.direct_io.map(|has| if has { "direct I/O" } else { "no direct I/O" }.into()),
                disk.room_bytes.map(|room| format!("room for {}", size(room))),
            ];
            ("disk", &disk.path, Vec::from_iter(facts.into_iter().flatten()))
        });
        let peers = self.peers.iter().map(|(name, addresses)| {
            ("peer", name, addresses.iter().map(ToString::to_string).collect())
        });
        writeln!(out, "\nBelow host memory")?;
        let rows = disks.chain(peers);
        table(out, rows.map(|(kind, name, facts)| [kind.into(), escaped(name), facts.join(", ")]))
    }
}
