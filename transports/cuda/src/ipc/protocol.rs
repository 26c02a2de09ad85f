//! What consumer and producer say over the control link.

use std::os::unix::fs::MetadataExt;

use kvferry_engine::transport::{Caller, TransportError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tether::Invitation;

pub(super) const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with [`Whereabouts`], in the newest version that both sides know.
    Locate { newest_version: u32 },
    /// Answered with [`Exports`], once the producer has tied the tether.
    Export(Invitation),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Whereabouts {
    pub version: u32,
    /// Without `/proc` these two are unknown, and the tether and the probe decide.
    pub boot_id: Option<String>,
    pub pid_namespace: Option<u64>,
    /// Finds the endpoint within the producer's own process.
    pub endpoint: u128,
}

impl Whereabouts {
    pub fn of(endpoint: u128) -> Self {
        Self {
            version: VERSION,
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino()),
            endpoint,
        }
    }
}

/// Whether both are known, and are not the same.
pub(super) fn differ<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
    one.is_some() && other.is_some() && one != other
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Exports {
    pub gpu: [u8; 16],
    pub spans: Vec<Span>,
    /// One for each region, and a last one for the probe.
    pub placements: Vec<Placement>,
    pub probe: Vec<u8>,
}

/// Memory whose addresses are contiguous in both processes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Span {
    /// One ordinary allocation, by its `CUipcMemHandle`.
    Legacy(Vec<u8>),
    /// Physical allocations, side by side.
    Virtual(Vec<Piece>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Piece {
    pub bytes: u64,
    pub handle: Handle,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Handle {
    /// The next one on the tether.
    Descriptor,
    Fabric(Vec<u8>),
}

/// Where a region starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    pub span: u32,
    pub offset: u64,
}

pub(super) async fn ask<T: DeserializeOwned>(
    producer: &dyn Caller,
    request: Request,
) -> Result<T, TransportError> {
    decode(&producer.call(encode(&request)?).await?)
}

pub(super) fn encode(message: &impl Serialize) -> Result<Vec<u8>, TransportError> {
    postcard::to_stdvec(message).map_err(malformed)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, TransportError> {
    postcard::from_bytes(bytes).map_err(malformed)
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> TransportError {
    TransportError::Failed(format!("malformed cuda_ipc message: {cause}"))
}

pub(super) fn random<const BYTES: usize>() -> Result<[u8; BYTES], TransportError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(TransportError::failed)
}

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let _ = (decode::<Request>(bytes), decode::<Whereabouts>(bytes), decode::<Exports>(bytes));
}

/// Later releases must read and write exactly these bytes, or speak a new version.
#[cfg(test)]
mod recorded {
    use super::*;

    #[track_caller]
    fn is_recorded_as<T>(message: T, recording: &[&[u8]])
    where
        T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
    {
        assert_eq!(encode(&message).unwrap(), recording.concat());
        assert_eq!(decode(&recording.concat()), Ok(message));
    }

    #[test]
    fn every_message_of_version_1_has_its_recorded_encoding() {
        is_recorded_as(Request::Locate { newest_version: 1 }, &[&[0, 1]]);
        let invitation = Invitation { socket: 300, nonce: [9; 16] };
        is_recorded_as(Request::Export(invitation), &[&[1, 172, 2], &[9; 16]]);
        let (boot_id, pid_namespace) = (Some("id".into()), Some(5));
        is_recorded_as(
            Whereabouts { version: 1, boot_id, pid_namespace, endpoint: 6 },
            &[&[1, 1, 2], b"id", &[1, 5, 6]],
        );
        let pieces = [Handle::Descriptor, Handle::Fabric(vec![4])];
        let pieces = pieces.map(|handle| Piece { bytes: 128, handle }).into();
        let spans = vec![Span::Legacy(vec![3]), Span::Virtual(pieces)];
        let placements = vec![Placement { span: 1, offset: 2 }];
        is_recorded_as(
            Exports { gpu: [7; 16], spans, placements, probe: vec![8] },
            &[&[7; 16], &[2, 0, 1, 3], &[1, 2, 128, 1, 0, 128, 1, 1, 1, 4], &[1, 1, 2], &[1, 8]],
        );
    }
}
