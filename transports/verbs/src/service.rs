//! The producer's end: queue pairs that the card serves by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvferry_engine::transport::{Service, TransportError, async_trait};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::card::Card;
use crate::driver::{Driver, stopped, unblocked};
use crate::sys::{Access, Depth, Pinned, Queues};
use crate::wire::{self, Hello, Join, Listed, MAX_LINKS, Ports, Request, Welcome};

pub(crate) struct VerbsService {
    driver: Driver,
    ports: Ports,
    links: Mutex<Links>,
}

/// By the consumer's number. Dropping one destroys its queue pairs, without which keys are useless.
#[derive(Default)]
struct Links(BTreeMap<u64, oneshot::Sender<()>>);

impl Links {
    /// The result closes when the link is to end.
    fn open(&mut self, link: u64, kept: &[u64]) -> Result<oneshot::Receiver<()>, TransportError> {
        // A later link is one that this request does not know of, since it was overtaken.
        self.0.retain(|other, _| *other > link || (*other < link && kept.contains(other)));
        if self.0.len() >= MAX_LINKS {
            return Err(TransportError::Failed(format!(
                "a consumer may try {MAX_LINKS} pairs of ports at once"
            )));
        }
        let (keep, ended) = oneshot::channel();
        self.0.insert(link, keep);
        Ok(ended)
    }
}

impl VerbsService {
    pub fn new(driver: Driver, ports: Vec<Listed>) -> Self {
        Self { driver, ports: Ports(ports), links: Mutex::default() }
    }
}

#[async_trait]
impl Service for VerbsService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let Join { port, memory, link, kept, hello } = match Request::decode(&request)? {
            Request::Ports => return wire::encode(&self.ports),
            Request::Join(join) => join,
        };
        let ended = self.links.lock().open(link, &kept)?;
        let (reply, answer) = oneshot::channel();
        self.driver.spawn(move |registered| async move {
            match unblocked(move || accept(registered.card_for_peer(port, memory)?, &hello)).await {
                Ok((_queues, welcome)) => {
                    let _ = reply.send(wire::encode(&welcome));
                    let _ = ended.await;
                }
                Err(error) => drop(reply.send(Err(error))),
            }
        });
        answer.await.map_err(|_| stopped())?.map_err(|error| match error {
            TransportError::Failed(why) => {
                TransportError::Failed(format!("at the producer, {why}"))
            }
            error => error,
        })
    }
}

fn accept(card: Arc<Card>, hello: &Hello) -> Result<(Queues, Welcome), TransportError> {
    let port = card.current_port()?;
    let queues = card.create_queues(hello.address.queue_pairs.len(), Depth::UNUSED)?;
    let first_packet = hello.first_packet % wire::NUMBERS;
    card.join(&port, &queues, &hello.address, first_packet, Access::RemoteRead)?;
    let (address, regions) = (card.address(&port, &queues), card.keyed(Pinned::remote_key));
    Ok((queues, Welcome { address, regions }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_that_the_consumer_has_given_up_are_ended_and_the_rest_are_bounded() {
        let mut links = Links::default();
        let mut open = |link, kept: &[u64]| {
            links.open(link, kept).map(|_| Vec::from_iter(links.0.keys().copied()))
        };
        assert_eq!(open(101, &[100]), Ok(vec![101]));
        assert_eq!(open(100, &[]), Ok(vec![100, 101]), "it was overtaken");
        assert_eq!(open(102, &[101]), Ok(vec![101, 102]));
        assert_eq!(open(102, &[101, 102]), Ok(vec![101, 102]), "it is rebuilt");
        let accepted = (0..100).rev().filter(|&link| open(link, &[]).is_ok()).count();
        assert_eq!(accepted, MAX_LINKS - 2);
        assert_eq!(open(103, &[102]), Ok(vec![102, 103]));
    }
}
