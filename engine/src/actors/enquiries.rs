//! What an engine says of itself, to its host and to peers.

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::{LedgerInput, Mailbox, NotificationLedger, PlanCaches};
use crate::config::limits::STATUS_ROWS;
use crate::error::{Error, ErrorKind};
use crate::ids::{HoldId, Incarnation, LinkId};
use crate::peer::{Heard, Peers, Respondent};
use crate::protocol::keys;
use crate::shared::Basics;
use crate::ticket::Seal;
use crate::transport::Rails;
use crate::types::{Role, Status};

pub(crate) struct Enquiries {
    pub basics: Arc<Basics>,
    pub role: Role,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    pub ledger: Mailbox<NotificationLedger>,
    pub plan_caches: Arc<PlanCaches>,
    pub peers: Arc<Peers>,
    pub ranks: watch::Receiver<Option<Vec<SocketAddr>>>,
}

impl Enquiries {
    fn check_schedules(&self) -> Result<(), Error> {
        if self.role.schedules() {
            return Ok(());
        }
        let (address, role) = (self.address, self.role.in_words());
        Err(Error::invalid(format!("{address} is {role}; give its instance's `listen` address")))
    }
}

#[async_trait]
impl Respondent for Enquiries {
    fn hear(&self, link: LinkId, heard: Heard) {
        self.ledger.post(LedgerInput::Heard(link, heard));
    }

    fn give_up(&self, hold: HoldId, seal: Seal) {
        self.ledger.post(LedgerInput::GiveUp(hold, seal));
    }

    async fn ranks(&self) -> Result<(Incarnation, Vec<SocketAddr>), Error> {
        let Role::Scheduler { ranks } = self.role else {
            return Ok((self.incarnation, Vec::new()));
        };
        // Half the time that the asker is likely to wait, so that it hears the reason.
        let (mut joined, patience) = (self.ranks.clone(), self.basics.config.peer_timeout / 2);
        let _ = timeout(patience, joined.wait_for(Option::is_some)).await;
        let addresses = joined.borrow().clone().ok_or_else(|| {
            let message = format!("not all {ranks} ranks of {} have joined it", self.address);
            Error::new(ErrorKind::PeerLost, message)
        })?;
        Ok((self.incarnation, addresses))
    }

    async fn status(&self) -> Result<Status, Error> {
        let (reply, mut from_ledger) = mpsc::unbounded_channel();
        self.ledger.post(LedgerInput::Status(reply));
        let ledger = from_ledger.recv().await.unwrap_or_default();

        let (reply, mut from_caches) = mpsc::unbounded_channel();
        self.plan_caches.ask_status(reply);
        let (mut claim_count, mut pulls) = (0, Vec::new());
        while let Some((claims, mut more)) = from_caches.recv().await {
            claim_count += claims;
            pulls.append(&mut more);
        }
        let pull_count = pulls.len();
        pulls.sort_by_key(|pull| std::cmp::Reverse(pull.age));
        pulls.truncate(STATUS_ROWS);

        self.basics.health.check()?;
        Ok(Status {
            address: self.address,
            role: self.role,
            hold_count: ledger.hold_count,
            holds: ledger.holds,
            pull_count,
            pulls,
            claim_count,
            early_messages: ledger.early_messages,
            peers: self.peers.statuses(),
            fingerprint: self.basics.standing.fingerprint.lock().clone(),
            draining: self.basics.standing.is_draining(),
            rails: self.basics.rails.iter().flat_map(Rails::statuses).take(STATUS_ROWS).collect(),
        })
    }

    fn set_draining(&self, draining: bool) -> Result<(), Error> {
        self.check_schedules()?;
        self.basics.standing.set_draining(draining);
        if draining {
            self.ledger.post(LedgerInput::Keys(keys::Input::Drain));
        }
        Ok(())
    }

    async fn withdraw(&self, request: Arc<str>) -> Result<usize, Error> {
        self.check_schedules()?;
        let (reply, mut from_ledger) = mpsc::unbounded_channel();
        self.ledger.post(LedgerInput::HoldsFor(request.clone(), reply));
        let holds = from_ledger.recv().await.unwrap_or_default();
        for hold in &holds {
            tracing::warn!(?request, %hold, "an operator has ended a hold");
            self.ledger.post(LedgerInput::Withdraw(*hold));
        }
        self.basics.health.check().map(|()| holds.len())
    }
}
