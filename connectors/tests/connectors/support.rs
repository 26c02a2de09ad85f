//! Stacks and hosts that the tests share.

use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_connectors::{
    Connector, MultiConnector, OffloadConnector, Stat, TransferConnector, TransferMode,
    TransferRole,
};
use kvferry_engine::EngineConfig;
use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::TransportRegistry;
use kvferry_mock::Mock;

/// With a lease that outlasts every test, so that expiry cannot hide a leak.
pub fn engine_config() -> EngineConfig {
    let mut config = EngineConfig::default();
    config.lease = Duration::from_secs(600);
    config.key_timeout = Duration::from_secs(600);
    config.peer_timeout = Duration::from_secs(40);
    config.stall_timeout = Duration::from_secs(40);
    config
}

pub fn transports(mock: &Mock) -> TransportRegistry {
    TransportRegistry::default().with(mock.clone())
}

pub fn transfer_as(role: TransferRole, mock: &Mock) -> TransferConnector {
    TransferConnector::new(engine_config(), transports(mock), role)
}

pub fn transfer(mock: &Mock) -> Box<dyn Connector> {
    Box::new(transfer_as(TransferRole::Both, mock))
}

pub fn pushing(mock: &Mock) -> Box<dyn Connector> {
    Box::new(transfer_as(TransferRole::Both, mock).mode(TransferMode::Push))
}

pub fn offload(bytes: u64) -> Box<dyn Connector> {
    Box::new(OffloadConnector::new(ByteSize(bytes)))
}

pub fn multi<const N: usize>(children: [Box<dyn Connector>; N]) -> Box<dyn Connector> {
    Box::new(MultiConnector::new(children.into()))
}

pub fn start(connector: Box<dyn Connector>, setup: Setup) -> Host {
    Host::start(&*connector, setup).unwrap()
}

/// The total of a metric where one of its labels has `value`.
pub fn labelled(host: &Host, name: &str, value: &str) -> u64 {
    let matches = |stat: &Stat| stat.name == name && stat.labels.iter().any(|(_, v)| v == value);
    host.stats().into_iter().filter(matches).map(|stat| stat.value).sum()
}

/// A prefill host that only transfers, and a decode host.
pub struct Pair {
    pub prefill: Host,
    pub decode: Host,
    /// Scripts decode's reads.
    pub mock: Mock,
}

impl Pair {
    pub fn transferring(prefill: Setup, decode: Setup) -> Self {
        Self::new(prefill, decode, transfer)
    }

    /// Dense caches, and a prefill in `mode`.
    pub fn in_mode(mode: TransferMode) -> Self {
        let mock = Mock::new();
        let prefill = Box::new(transfer_as(TransferRole::Producer, &mock).mode(mode));
        let mut setup = Setup::dense(1);
        setup.pool_blocks = 2048;
        Self { prefill: start(prefill, setup.clone()), decode: start(transfer(&mock), setup), mock }
    }

    /// Decode has offload + transfer.
    pub fn stacked(setup: Setup) -> Self {
        Self::new(setup.clone(), setup, |mock| multi([offload(64 << 20), transfer(mock)]))
    }

    pub fn new(prefill: Setup, decode: Setup, stack: impl Fn(&Mock) -> Box<dyn Connector>) -> Self {
        let mock = Mock::new();
        let prefill = start(Box::new(transfer_as(TransferRole::Producer, &mock)), prefill);
        Self { prefill, decode: start(stack(&mock), decode), mock }
    }

    /// Prefills `tokens`, and gives the request that a router would send to decode.
    pub fn prefill(&mut self, id: &str, tokens: impl Iterator<Item = u32> + Clone) -> Prompt {
        let served = self.prefill.serve(Prompt::new(id, tokens.clone()).for_remote_decode());
        Prompt::new(id, tokens).params(served.handoff())
    }

    /// Makes decode compute and store `tokens`.
    pub fn warm(&mut self, tokens: impl Iterator<Item = u32>) {
        self.decode.serve(Prompt::new("warm", tokens));
        self.decode.wait_for_saves();
    }

    /// Steps both until every request is gone.
    pub fn run(&mut self) {
        self.prefill.step_until(|prefill| {
            self.decode.step();
            prefill.live().is_empty()
        });
        self.settle();
    }

    pub fn settle(&mut self) {
        self.decode.settle();
        self.prefill.settle();
    }
}
