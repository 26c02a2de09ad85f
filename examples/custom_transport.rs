//! A whole transport from outside kvferry: it fetches the payload over the control link.
//!
//! That is slow, but it needs no port of its own, it is encrypted, and it shows every duty of a
//! transport. `cargo test --example custom_transport` runs the conformance suite on it.

use std::sync::Arc;

use kvferry::memory::{self, Region};
use kvferry::transfer::{Batch, ChunkSize, Chunks, Ends, Location, Shape, Transfer};
use kvferry::transport::{
    Caller, Capabilities, Connection, Context, Endpoint, GrantId, Grants, Producer, Read, Service,
    Transport, TransportError, TransportFactory, async_trait,
};
use kvferry::{Config, Role};

/// Little enough to copy on the control thread. A transport for real use has threads for that.
const PIECE_BYTES: u64 = 64 << 10;
const GREETING: &[u8] = b"relay 1";

struct Relay;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {}

impl TransportFactory for Relay {
    fn name(&self) -> &str {
        "relay"
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let Options {} = context.parse_options()?;
        Ok(Arc::new(Self))
    }

    fn pins_memory(&self) -> bool {
        false
    }
}

#[async_trait]
impl Transport for Relay {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.pins_memory = false;
        capabilities.serves_under_grant = true;
        capabilities
    }

    fn describe(&self) -> String {
        "payload over the control link".into()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(Registered(regions.into())))
    }

    async fn drain(&self) {}
}

struct Registered(Vec<Region>);

#[async_trait]
impl Endpoint for Registered {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(Arc::new(Serving { regions: self.0.clone(), grants }))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        if producer.service.call(GREETING.into()).await? != GREETING {
            return Err(TransportError::Unusable("the producer has another version".into()));
        }
        let source_lens = producer.regions.iter().map(|region| region.len).collect();
        Ok(Arc::new(Reading { regions: self.0.clone(), source_lens, service: producer.service }))
    }
}

struct Serving {
    regions: Vec<Region>,
    grants: Arc<dyn Grants>,
}

#[async_trait]
impl Service for Serving {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        if request == GREETING {
            return Ok(request);
        }
        // A peer's input: bound its size, then check that the hold has every byte of it.
        let (grant, piece): (GrantId, Transfer) =
            serde_json::from_slice(&request).map_err(TransportError::failed)?;
        if piece.bytes() > PIECE_BYTES || piece.batches.iter().any(|batch| batch.bytes() == 0) {
            return Err(TransportError::failed(format!("a piece has 1 to {PIECE_BYTES} bytes")));
        }
        let grant = self.grants.get(grant).ok_or(TransportError::GrantEnded)?;
        grant.check(&piece)?;

        let buffer = [Region::allocate(piece.bytes()).map_err(TransportError::failed)?];
        let mut copied = Ok(());
        grant.while_live(&mut || copied = memory::copy(&piece, &self.regions, &buffer))?;
        let mut payload = vec![0; piece.bytes() as usize];
        copied.and_then(|()| buffer[0].read(0, &mut payload)).map_err(TransportError::failed)?;
        Ok(payload)
    }
}

struct Reading {
    regions: Vec<Region>,
    source_lens: Vec<u64>,
    service: Arc<dyn Caller>,
}

#[async_trait]
impl Connection for Reading {
    /// Only this future writes the target, so dropping it is all that a cancel takes.
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let target_lens = Region::lens(&self.regions);
        read.transfer().check_source(&self.source_lens).map_err(TransportError::failed)?;
        read.transfer().check_target(&target_lens).map_err(TransportError::failed)?;

        let buffer = [Region::allocate(PIECE_BYTES).map_err(TransportError::failed)?];
        for piece in Chunks::of(read.transfer(), ChunkSize { bytes: PIECE_BYTES, ..ChunkSize::ANY })
        {
            let gather = packed(&piece, |ends| &mut ends.target);
            let request =
                serde_json::to_vec(&(read.grant(), gather)).map_err(TransportError::failed)?;
            let payload = self.service.call(request).await?;
            if payload.len() as u64 != piece.bytes() {
                return Err(TransportError::failed("the producer's answer has the wrong length"));
            }
            buffer[0].write(0, &payload).map_err(TransportError::failed)?;
            let scatter = packed(&piece, |ends| &mut ends.source);
            memory::copy(&scatter, &buffer, &self.regions).map_err(TransportError::failed)?;
            read.advance(piece.bytes());
        }
        Ok(())
    }
}

/// The runs of `piece`, with one end of each moved into a buffer where they lie side by side.
fn packed(piece: &Transfer, end: fn(&mut Ends<Location>) -> &mut Location) -> Transfer {
    let (mut batches, mut offset) = (Vec::new(), 0);
    for batch in &piece.batches {
        let mut bases = Vec::new();
        for run in batch.runs() {
            let mut base = Ends { source: run.source, target: run.target };
            *end(&mut base) = Location { region: 0, offset };
            bases.push(base);
            offset += run.bytes;
        }
        let shape = Shape::contiguous(batch.shape.run_bytes);
        batches.push(Batch { bases, pages: vec![Ends::default()], shape });
    }
    Transfer { batches }
}

fn main() -> Result<(), kvferry::Error> {
    // A config chooses it by name, here as the last resort.
    let config: Config = r#"transports = ["shm", "tcp", "relay"]"#.parse()?;
    let engine = config.start_with(Role::Solo, kvferry::transports().with(Relay))?;
    for transport in engine.transports() {
        println!("{}: {}", transport.name, transport.reason);
    }
    Ok(())
}

#[cfg(test)]
mod conformance {
    use kvferry_engine::testing::conformance::Subject;

    kvferry_engine::conformance!(Subject::new(super::Relay).large_bytes(1 << 20));
}
