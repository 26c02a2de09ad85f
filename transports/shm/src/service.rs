//! The producer's end: says which process it is and where its regions lie, and proves it.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{Board, BoardNotice, Grants, Service, TransportError, async_trait};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// Part of the protocol: wire version 1 carries this refusal as `Unusable`, so a consumer knows it
/// by its words.
pub(crate) const ANOTHER_HOST: &str = "the producer is on another host";

pub(crate) type Challenge = [u8; 32];

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: u32,
    pub scope: Scope,
    pub challenge: Challenge,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub pid: i32,
    pub uid: u32,
    /// Where the producer keeps its [`proof`].
    pub proof_address: u64,
    pub regions: Vec<Exposed>,
    pub board: Option<BoardNotice>,
}

impl Welcome {
    /// With the producer's pid, if it is well formed for regions of these lengths.
    pub fn decode(bytes: &[u8], region_lens: &[u64]) -> Option<(Self, Pid)> {
        let welcome: Self = postcard::from_bytes(bytes).ok()?;
        let fits = |(it, len): (&Exposed, &u64)| it.address.saturating_add(*len) <= i64::MAX as u64;
        let is_valid = welcome.regions.len() == region_lens.len()
            && welcome.regions.iter().zip(region_lens).all(fits);
        let pid = Pid::from_raw(welcome.pid.max(0))?;
        is_valid.then_some((welcome, pid))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Exposed {
    pub address: u64,
    pub file: Option<SharedFile>,
}

/// The producer's descriptor of a file in memory, and that file's identity.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SharedFile {
    pub fd: i32,
    pub device: u64,
    pub inode: u64,
}

/// Within what a pid means one process. Without `/proc` it is unknown, and the proof decides.
#[derive(Serialize, Deserialize)]
pub(crate) struct Scope {
    boot_id: Option<String>,
    pid_namespace: Option<u64>,
}

impl Scope {
    pub fn current() -> Self {
        Self {
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino()),
        }
    }

    pub fn check_same(&self, other: &Self) -> Result<(), TransportError> {
        fn differ<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
            a.is_some() && b.is_some() && a != b
        }
        if differ(&self.boot_id, &other.boot_id) {
            return Err(TransportError::not_applicable(ANOTHER_HOST));
        }
        if differ(&self.pid_namespace, &other.pid_namespace) {
            return Err(TransportError::unusable(
                "the producer is in another pid namespace; let the containers share one (Docker's \
                 `--pid`, Kubernetes' `shareProcessNamespace` or `hostPID`)",
            ));
        }
        Ok(())
    }
}

pub(crate) struct ShmService {
    regions: Arc<[Region]>,
    grants: Arc<dyn Grants>,
    proof: OnceLock<Challenge>,
}

impl ShmService {
    pub fn new(regions: Arc<[Region]>, grants: Arc<dyn Grants>) -> Self {
        Self { regions, grants, proof: OnceLock::new() }
    }
}

#[async_trait]
impl Service for ShmService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let Hello { version, scope, challenge } = postcard::from_bytes(&request)
            .map_err(|_| TransportError::failed("the greeting is malformed"))?;
        if version != VERSION {
            return Err(TransportError::unusable(format!(
                "the consumer speaks version {version} of the shm transport, the producer {VERSION}"
            )));
        }
        Scope::current().check_same(&scope)?;
        let regions = self.regions.iter().map(|region| (region.address(), region.info().len));
        let board = self.grants.board().map(Board::notice);
        let proof = self.proof.get_or_init(|| proof(&challenge, regions, board).into());
        let welcome = Welcome {
            pid: rustix::process::getpid().as_raw_pid(),
            uid: rustix::process::getuid().as_raw(),
            proof_address: proof.as_ptr().expose_provenance() as u64,
            regions: self.regions.iter().map(expose).collect(),
            board,
        };
        postcard::to_stdvec(&welcome).map_err(TransportError::failed)
    }
}

/// No namesake elsewhere has these bytes. A liar who passes the challenge on to another engine on
/// this host can name that engine's regions, which it could have asked for, and no other memory.
pub(crate) fn proof(
    challenge: &Challenge,
    regions: impl Iterator<Item = (u64, u64)>,
    board: Option<BoardNotice>,
) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_keyed(challenge);
    for (address, len) in regions {
        hasher.update(&address.to_le_bytes()).update(&len.to_le_bytes());
    }
    hasher.update(&postcard::to_stdvec(&board).unwrap_or_default()).finalize()
}

fn expose(region: &Region) -> Exposed {
    let file = region.shared_file().and_then(|fd| {
        let stat = rustix::fs::fstat(fd).ok()?;
        Some(SharedFile { fd: fd.as_raw_fd(), device: stat.st_dev, inode: stat.st_ino })
    });
    Exposed { address: region.address(), file }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_host_or_pid_namespace_is_named_and_an_unknown_one_is_left_to_the_proof() {
        let scope =
            |boot_id: &str, inode| Scope { boot_id: Some(boot_id.into()), pid_namespace: inode };
        let refusal = |other| scope("a", Some(1)).check_same(&other);
        assert_eq!(refusal(scope("b", Some(2))), Err(TransportError::not_applicable(ANOTHER_HOST)));
        let Err(TransportError::Unusable(cause)) = refusal(scope("a", Some(2))) else {
            panic!("an operator can mend this, so it is a fallback");
        };
        assert!(cause.contains("another pid namespace"), "{cause}");
        assert_eq!(refusal(scope("a", Some(1))), Ok(()));
        assert_eq!(refusal(scope("a", None)), Ok(()));
    }
}
