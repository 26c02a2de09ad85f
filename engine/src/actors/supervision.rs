//! Restarting an actor that panics.
//!
//! actix's `Supervisor` restarts an actor that stops, but a panic would take the actor with it. So
//! the shell catches the panic and stops. The state and the mailbox are kept, and the input that
//! was being handled is delivered again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use actix::{Actor, ActorContext, Addr, ArbiterHandle, AsyncContext, Context, Handler, Message};
use actix::{Supervised, Supervisor};

use crate::runtime::Runtime;

/// What an actor does.
pub(crate) trait Behaviour: Unpin + Sized + 'static {
    /// As metrics label it.
    const NAME: &'static str;
    type Args: Send;
    type Input: Clone + Send + Unpin;

    fn new(runtime: Arc<Runtime>, args: Self::Args) -> Self;

    /// Handling an input twice, or again after a panic half-way, must do no harm.
    fn handle(&mut self, input: Self::Input, me: &Mailbox<Self>);
}

pub(crate) struct Mailbox<B: Behaviour>(Addr<Shell<B>>);

impl<B: Behaviour> Clone for Mailbox<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Behaviour> Mailbox<B> {
    /// The actor runs until its last mailbox is dropped.
    pub fn start(arbiter: &ArbiterHandle, runtime: Weak<Runtime>, args: B::Args) -> Self {
        Self(Supervisor::start_in_arbiter(arbiter, move |_| {
            let runtime = runtime.upgrade().expect("the engine's thread keeps its runtime");
            Shell { behaviour: B::new(runtime.clone(), args), runtime, interrupted: None }
        }))
    }

    /// Never waits. Mailboxes are bounded by the limits on what is admitted.
    pub fn post(&self, input: B::Input) {
        self.0.do_send(Mail(input));
    }
}

struct Shell<B: Behaviour> {
    behaviour: B,
    runtime: Arc<Runtime>,
    interrupted: Option<B::Input>,
}

struct Mail<I>(I);

impl<I> Message for Mail<I> {
    type Result = ();
}

impl<B: Behaviour> Actor for Shell<B> {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some(input) = self.interrupted.take() {
            self.deliver(input, context);
        }
    }
}

impl<B: Behaviour> Supervised for Shell<B> {}

impl<B: Behaviour> Handler<Mail<B::Input>> for Shell<B> {
    type Result = ();

    fn handle(&mut self, Mail(input): Mail<B::Input>, context: &mut Context<Self>) {
        self.deliver(input, context);
    }
}

impl<B: Behaviour> Shell<B> {
    fn deliver(&mut self, input: B::Input, context: &mut Context<Self>) {
        let (health, me) = (&self.runtime.setup.health, Mailbox(context.address()));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            #[cfg(feature = "testing")]
            let _trips_afterwards = health.tripwires.cross(B::NAME);
            self.behaviour.handle(input.clone(), &me);
        }));
        if outcome.is_err() && health.panicked(B::NAME) {
            self.interrupted = Some(input);
            context.stop();
        }
    }
}
