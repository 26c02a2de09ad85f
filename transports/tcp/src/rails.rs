//! A connection over several cards. The engine finds the pairs that connect, and spreads the reads.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_engine::transport::{Connection, Fabric, Rail, Read, TransportError, async_trait};
use tokio::task::AbortHandle;

use crate::cards;
use crate::dialler::{Dialler, Invited};
use crate::wire::MAX_RAIL_STREAMS;

/// How often rails are tried again where none has connected.
const RETRY: Duration = Duration::from_secs(10);

struct TcpFabric {
    dialler: Dialler,
    theirs: Vec<IpAddr>,
    pairs: Vec<[usize; 2]>,
    encrypt: bool,
}

/// Connects to a producer that has named its rails in `invited`.
pub(crate) async fn connect(
    dialler: Dialler,
    invited: Invited,
) -> Result<Arc<dyn Connection>, TransportError> {
    let (theirs, encrypt) = (invited.rails.clone(), invited.is_encrypted());
    let pairs = cards::pairs(&dialler.shared.cards, &theirs);
    let fabric = Arc::new(TcpFabric { dialler, theirs, pairs, encrypt });
    let (dialler, now) = (&fabric.dialler, Instant::now());
    // The other half of the time is for the address that is known to work.
    let halfway = dialler.producer.deadline.map(|end| now + end.saturating_duration_since(now) / 2);
    let error = match fabric.clone().join(halfway).await {
        Ok(rails) => return Ok(rails),
        Err(error) => error,
    };
    let cause =
        format!("reading {} at the address of its control link: {error}", dialler.producer.host);
    if !dialler.shared.context.may_fall_back(&cause) {
        return Err(error);
    }
    let direct = dialler.open_direct(invited).await?;
    let rails = Arc::new(OnceLock::new());
    let retrying = tokio::spawn(fabric.keep_trying(rails.clone())).abort_handle();
    Ok(Arc::new(Stopgap { direct, rails, retrying }))
}

impl TcpFabric {
    async fn join(
        self: Arc<Self>,
        deadline: Option<Instant>,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let Dialler { shared, producer, .. } = &self.dialler;
        if self.pairs.is_empty() {
            let theirs = &self.theirs;
            return Err(TransportError::Unusable(format!(
                "no rail here can reach any of {theirs:?}"
            )));
        }
        let rail = |&[local, remote]: &[usize; 2]| Rail {
            local: shared.cards[local].address().to_string(),
            remote: self.theirs[remote].to_string(),
        };
        let mut producer = producer.clone();
        producer.deadline = deadline;
        shared
            .context
            .rails
            .connect(&producer, self.pairs.iter().map(rail).collect(), self.clone())
            .await
    }

    async fn keep_trying(self: Arc<Self>, rails: Arc<OnceLock<Arc<dyn Connection>>>) {
        while rails.get().is_none() {
            tokio::time::sleep(RETRY).await;
            if let Ok(joined) = self.clone().join(None).await {
                rails.get_or_init(|| joined);
            }
        }
    }
}

#[async_trait]
impl Fabric for TcpFabric {
    async fn connect(&self, rail: usize) -> Result<Arc<dyn Connection>, TransportError> {
        let (Self { dialler, theirs, .. }, pair @ [local, remote]) = (self, self.pairs[rail]);
        let cards = &dialler.shared.cards;
        let share = dialler.shared.options.streams().div_ceil(cards.len().min(theirs.len()));
        let invited = dialler.greet(share.min(MAX_RAIL_STREAMS), self.encrypt, Some(pair)).await?;
        let address = SocketAddr::new(theirs[remote], invited.port);
        dialler.open(invited, Some(&cards[local]), address, None).await
    }

    fn target_lens(&self) -> Vec<u64> {
        self.dialler.memory.lens.clone()
    }
}

/// Reads at the control link's address until a rail connects.
struct Stopgap {
    direct: Arc<dyn Connection>,
    rails: Arc<OnceLock<Arc<dyn Connection>>>,
    retrying: AbortHandle,
}

#[async_trait]
impl Connection for Stopgap {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        self.rails.get().unwrap_or(&self.direct).read(read).await
    }

    fn path(&self) -> Option<String> {
        self.rails.get().unwrap_or(&self.direct).path()
    }
}

impl Drop for Stopgap {
    fn drop(&mut self) {
        self.retrying.abort();
    }
}
