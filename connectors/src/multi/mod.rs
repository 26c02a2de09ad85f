//! Several connectors as one.
#![deny(clippy::missing_trait_methods)]

mod scheduler;
mod worker;

use kvferry_engine::Error;
use serde::{Deserialize, Serialize};

use crate::step::foreign_message;
use crate::{Connector, Instance, Message, RequestId, SchedulerSide, WorkerSide};
use scheduler::MultiScheduler;
use worker::MultiWorker;

/// Stacks connectors, which may be stacks themselves.
///
/// Saves go to every child. Loads follow the order: each child supplies what it has beyond the
/// ones before it, and the one that supplies the last token also supplies the window and recurrent
/// groups. The host gets one completion, when the last child has let go of the blocks.
pub struct MultiConnector {
    children: Vec<Box<dyn Connector>>,
}

impl MultiConnector {
    /// Stacks `children`, the cheapest to load from first.
    pub fn new(children: Vec<Box<dyn Connector>>) -> Self {
        Self { children }
    }

    fn names(&self) -> Vec<String> {
        self.children.iter().map(|child| child.name().into()).collect()
    }
}

impl Connector for MultiConnector {
    fn name(&self) -> &str {
        "multi"
    }

    fn pins_memory(&self) -> bool {
        self.children.iter().any(|child| child.pins_memory())
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        instance.check()?;
        let children = self.children.iter().map(|child| child.scheduler(instance));
        let children = children.collect::<Result<_, _>>()?;
        Ok(Box::new(MultiScheduler::new(instance.clone(), self.names(), children)))
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        instance.check_rank(rank)?;
        let children = self.children.iter().map(|child| child.worker(instance, rank));
        Ok(Box::new(MultiWorker::new(self.names(), children.collect::<Result<_, _>>()?)))
    }
}

/// Indices of children.
type Children = Vec<usize>;

/// Tells the ranks which children each completion waits for.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Step {
    children: Bundle,
    loads: Vec<(RequestId, Children)>,
    saves: Vec<(RequestId, Children)>,
    /// Saves of requests that ended while loading. Their one completion is the load's.
    saves_within_loads: Vec<(RequestId, Children)>,
}

/// A message for each child, or none at all if every one would be empty.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Bundle(Vec<Message>);

impl Bundle {
    fn new(messages: Vec<Message>) -> Self {
        Self(if messages.iter().all(Message::is_empty) { Vec::new() } else { messages })
    }

    fn open(self, children: usize) -> Result<Vec<Message>, Error> {
        match self.0.len() {
            0 => Ok(vec![Message::default(); children]),
            len if len == children => Ok(self.0),
            _ => Err(foreign_message()),
        }
    }
}
