//! Looking into another instance, and giving it commands.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Planner, Route, out_of_turn};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::message::{Card, Query, Reply};
use crate::protocol::route::Attempts;
use crate::telemetry::RailStatus;
use crate::transport::Features;
use crate::types::{Inspection, RankReport, Role, Status};

impl Planner {
    pub async fn inspect(&self, address: SocketAddr) -> Result<Inspection, Error> {
        let link = self.peers.dial(address, |_, _| {}).await?;
        let status = self.ask_status(&link[0]).await?;
        let ranks = if let Role::Scheduler { .. } = status.role {
            let addresses = self.peers.ask_ranks(&link[0]).await.map(|(_, it)| it);
            let reports = addresses.unwrap_or_default().into_iter().map(|address| async move {
                self.inspect_rank(&self.peers.dial(address, |_, _| {}).await?[0]).await
            });
            try_join_all(reports).await?
        } else {
            vec![self.inspect_rank(&link[0]).await?]
        };
        Ok(Inspection { status, ranks })
    }

    pub async fn set_draining(&self, address: SocketAddr, draining: bool) -> Result<Status, Error> {
        match self.command(address, Query::SetDraining(draining)).await? {
            (Reply::Status(status), _) => Ok(status),
            (_, link) => Err(out_of_turn(&link)),
        }
    }

    pub async fn withdraw(&self, address: SocketAddr, request: Arc<str>) -> Result<usize, Error> {
        match self.command(address, Query::Withdraw { request }).await? {
            (Reply::Withdrawn { holds }, _) => Ok(holds),
            (_, link) => Err(out_of_turn(&link)),
        }
    }

    async fn command(&self, address: SocketAddr, command: Query) -> Result<(Reply, Link), Error> {
        let links = self.peers.dial(address, |_, _| {}).await?;
        if !links[0].features().contains(Features::COMMANDS) {
            let message = format!("{address} runs an older release, which takes no commands");
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        Ok((self.peers.patiently(address, links[0].query(command)).await?, links[0].clone()))
    }

    async fn ask_status(&self, link: &Link) -> Result<Status, Error> {
        match self.peers.patiently(link.peer(), link.query(Query::Status)).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(out_of_turn(link)),
        }
    }

    async fn inspect_rank(&self, link: &Link) -> Result<RankReport, Error> {
        let status = self.ask_status(link).await?;
        let card =
            self.ask_cards(std::slice::from_ref(link)).await.map(|mut cards| cards.remove(0));
        let layout = card.as_ref().ok().map(|card| (*card.layout).clone());
        let address = link.peer();
        let (transport, path, rails) = match self.choose_transport(link, card).await {
            Ok((name, path, rails)) => (Ok(name), path, rails),
            Err(error) => (Err(error), None, Vec::new()),
        };
        Ok(RankReport { address, status, layout, transport, path, rails })
    }

    async fn choose_transport(
        &self,
        link: &Link,
        card: Result<Card, Error>,
    ) -> Result<(String, Option<String>, Vec<RailStatus>), Error> {
        let cache = self.cache.get().map_err(|_| {
            Error::new(ErrorKind::Transport, "the inspecting engine has no cache to connect with")
        })?;
        let route = Route::new(&self.peers.basics, &cache, link, card?.regions);
        let connected = route.next(&mut Attempts::default()).await?;
        let rails = match self.peers.basics.rails.iter().find(|it| it.are_of(&connected.name)) {
            Some(rails) => rails.survey(link.peer().ip()).await,
            None => Vec::new(),
        };
        Ok((connected.name.to_string(), connected.connection.path(), rails))
    }
}
