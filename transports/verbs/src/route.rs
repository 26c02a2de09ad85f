//! Finds the ports by which a consumer reaches a producer.
//!
//! Those nearest the two caches become rails. Some fabrics join only cards of one rail, so if none
//! of those pairs connects, the others are tried on a beacon, which spares pinning a cache for each.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::maybe_done;
use futures_util::{StreamExt, stream};
use kvferry_engine::transport::{
    Connection, Context, Fabric, Features, Producer, Rail, TransportError, async_trait,
};
use tokio::time::{sleep, timeout, timeout_at};

use crate::connection::{Dialler, Way};
use crate::pairs::{self, Pair, count_nearest};
use crate::wire::{self, Listed, MAX_LINKS, Memory, Ports, Request};

/// How long the nearest pairs are tried alone. One that leads nowhere is silent for longer.
const HEAD_START: Duration = Duration::from_secs(1);
/// How long a nearer pair may take to answer, once a farther one has.
const GRACE: Duration = Duration::from_millis(250);

type Connected = Result<Arc<dyn Connection>, TransportError>;

pub(crate) struct Route<'a> {
    pub dialler: Arc<Dialler>,
    pub context: &'a Context,
}

impl Route<'_> {
    pub async fn connect(&self, ours: Vec<Listed>) -> Connected {
        let producer = &self.dialler.producer;
        if !producer.features.contains(Features::VERBS_PORTS) {
            return Ok(Arc::new(self.dialler.open(Way::FirstPorts).await?));
        }
        let theirs: Ports = wire::call(producer, &Request::Ports).await?;
        theirs.check()?;
        let (near, far): (Vec<_>, Vec<_>) =
            pairs::ranked(&ours, &theirs.0).into_iter().partition(Pair::is_nearest);
        let has_rails = count_nearest(&ours) > 1;
        if far.is_empty() {
            return self.join(near, has_rails, producer.deadline).await;
        }

        let now = Instant::now();
        let halfway = producer.deadline.map(|end| now + end.saturating_duration_since(now) / 2);
        let mut scouting = pin!(maybe_done(self.scout(far)));
        let meanwhile = async {
            sleep(HEAD_START).await;
            scouting.as_mut().await;
            pending::<Infallible>().await
        };
        let cause = tokio::select! {
            outcome = self.join(near, has_rails, halfway) => match outcome {
                Ok(connection) => return Ok(connection),
                Err(cause) => cause,
            },
            never = meanwhile => match never {},
        };
        until(producer.deadline, scouting.as_mut()).await;
        let found = scouting.take_output().unwrap_or_default();
        let Some(Pair { ours, theirs }) = found.first() else {
            return Err(TransportError::Failed(format!(
                "{cause}; no farther port connects either"
            )));
        };
        let detour = format!("from {} to the producer's {}", ours.name, theirs.name);
        if !self.context.may_fall_back(&format!("reading by a farther card, {detour}: {cause}")) {
            return Err(TransportError::Unusable(format!(
                "{cause}; `allow_fallback` would let it read by a farther card, {detour}"
            )));
        }
        self.join(found, has_rails, producer.deadline).await
    }

    /// `has_rails` if the status lists this side's ports, and so must show which are in use.
    async fn join(
        &self,
        pairs: Vec<Pair>,
        has_rails: bool,
        deadline: Option<Instant>,
    ) -> Connected {
        match &pairs[..] {
            [] => Err(TransportError::unusable(
                "one side's nearest ports are on InfiniBand and the other's on RoCE; set `device` \
                 on both",
            )),
            [pair] if !has_rails => {
                let opened =
                    until(deadline, self.dialler.open(Way::new(pair, Memory::Cache))).await;
                Ok(Arc::new(opened.unwrap_or_else(|| Err(silent(pair)))?))
            }
            _ => {
                let rail = |Pair { ours, theirs }: &Pair| Rail {
                    local: ours.name.clone(),
                    remote: theirs.name.clone(),
                };
                let mut producer: Producer = self.dialler.producer.clone();
                producer.deadline = deadline;
                let candidates = pairs.iter().map(rail).collect();
                let fabric = Arc::new(Candidates { dialler: self.dialler.clone(), pairs });
                self.context.rails.connect(&producer, candidates, fabric).await
            }
        }
    }

    /// The nearest of `pairs` that carry data, with each port in at most one.
    async fn scout(&self, pairs: Vec<Pair>) -> Vec<Pair> {
        let dialler = &self.dialler;
        let attempt = |(rank, pair): (usize, Pair)| async move {
            dialler.open(Way::new(&pair, Memory::Beacon)).await.ok().map(|_| (rank, pair))
        };
        // The nearest pairs are still being dialled, and need links too.
        let attempts = stream::iter(pairs).enumerate().map(attempt).buffer_unordered(MAX_LINKS / 2);
        let mut answers = pin!(attempts.filter_map(std::future::ready));
        let mut answered = Vec::from_iter(answers.next().await);
        let others = async {
            while let Some(answer) = answers.next().await {
                answered.push(answer);
            }
        };
        let _ = timeout(GRACE, others).await;

        answered.sort_by_key(|(rank, _)| *rank);
        let mut chosen = Vec::<Pair>::new();
        for (_, pair) in answered {
            let suits =
                |it: &Pair| it.distance() == pair.distance() && !it.shares_an_end_with(&pair);
            if chosen.iter().all(suits) {
                chosen.push(pair);
            }
        }
        chosen
    }
}

async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline.into(), work).await.ok(),
        None => Some(work.await),
    }
}

fn silent(Pair { ours, theirs }: &Pair) -> TransportError {
    TransportError::Failed(format!(
        "{} did not connect to the producer's {} in time; check `device` and `gid_index` on both \
         sides",
        ours.name, theirs.name
    ))
}

struct Candidates {
    dialler: Arc<Dialler>,
    pairs: Vec<Pair>,
}

#[async_trait]
impl Fabric for Candidates {
    async fn connect(&self, rail: usize) -> Connected {
        let connection = self.dialler.open(Way::new(&self.pairs[rail], Memory::Cache)).await?;
        Ok(Arc::new(connection.into_rail()))
    }

    fn target_lens(&self) -> Vec<u64> {
        self.dialler.target_lens.clone()
    }
}
