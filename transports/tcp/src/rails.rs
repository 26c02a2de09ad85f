//! A connection over several cards. The engine finds the pairs that connect, and spreads the reads.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use kvferry_engine::transport::{
    Connection, Fabric, Rail, Read, Spread, TransportError, async_trait,
};

use crate::cards;
use crate::dialler::{Dialler, Invited};
use crate::wire::MAX_RAIL_STREAMS;

struct TcpFabric {
    dialler: Dialler,
    theirs: Vec<IpAddr>,
    pairs: Vec<[usize; 2]>,
    encrypt: bool,
}

/// Connects this node's rails to those that `invited` names.
pub(crate) async fn connect(
    dialler: Dialler,
    invited: Invited,
) -> Result<Arc<dyn Connection>, TransportError> {
    let (theirs, encrypt) = (invited.rails.clone(), invited.is_encrypted());
    let pairs = cards::pairs(&dialler.shared.cards, &theirs);
    let fabric = Arc::new(TcpFabric { dialler, theirs, pairs, encrypt });
    let TcpFabric { dialler: dialler @ Dialler { shared, producer, .. }, theirs, pairs, .. } =
        &*fabric;
    let rail = |&[local, remote]: &[usize; 2]| Rail {
        local: shared.cards[local].address().to_string(),
        remote: theirs[remote].to_string(),
    };
    let rails =
        shared.context.rails.dial(producer, pairs.iter().map(rail).collect(), fabric.clone());

    // The other half of the time is for the address that is known to work.
    let now = Instant::now();
    let halfway = producer.deadline.map(|end| now + end.saturating_duration_since(now) / 2);
    let error = match rails.wait_until_up(halfway).await {
        Ok(()) => return Ok(Arc::new(rails)),
        Err(_) if pairs.is_empty() => TransportError::Unusable(format!(
            "`rails` is set here, and the producer's are {theirs:?}; list them on both sides"
        )),
        Err(error) => error,
    };
    let cause = format!("reading {} at the address of its control link: {error}", producer.host);
    if !shared.context.may_fall_back(&cause) {
        return Err(error);
    }
    Ok(Arc::new(Stopgap { direct: dialler.open_direct(invited).await?, rails }))
}

#[async_trait]
impl Fabric for TcpFabric {
    async fn connect(&self, rail: usize) -> Result<Arc<dyn Connection>, TransportError> {
        let (Self { dialler, theirs, .. }, pair @ [local, remote]) = (self, self.pairs[rail]);
        let cards = &dialler.shared.cards;
        let share = dialler.shared.options.streams().div_ceil(cards.len().max(theirs.len()));
        let invited = dialler.greet(share.min(MAX_RAIL_STREAMS), self.encrypt, Some(pair)).await?;
        let address = SocketAddr::new(theirs[remote], invited.port);
        dialler.open(invited, Some(&cards[local]), address, None).await
    }

    fn target_lens(&self) -> Vec<u64> {
        self.dialler.memory.lens.clone()
    }

    fn shares_cards(&self) -> bool {
        true
    }
}

/// Reads at the control link's address while no rail is up.
struct Stopgap {
    direct: Arc<dyn Connection>,
    rails: Spread,
}

impl Stopgap {
    fn best(&self) -> &dyn Connection {
        if self.rails.is_up() { &self.rails } else { &*self.direct }
    }
}

#[async_trait]
impl Connection for Stopgap {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        self.best().read(read).await
    }

    fn path(&self) -> Option<String> {
        self.best().path()
    }
}
