//! The threads that drive every stream. Each sleeps in `epoll`, and gives ready streams turns.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use kvferry_engine::transport::Workers;
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token, Waker};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::vectored::{Scratch, Socket};
use crate::wire::EXPRESS_STREAMS;

const MAILBOX: Token = Token(usize::MAX);

/// One end of a socket, and its protocol's state.
pub(crate) trait Stream: Send {
    fn socket(&mut self) -> &mut TcpStream;

    /// Does a bounded amount of work. After `WouldBlock` it is called again once the socket is ready
    /// or the handle wakes it; after any other error it is dropped.
    fn turn(&mut self, scratch: &mut Scratch) -> io::Result<Socket>;

    /// Learns why it is about to be dropped.
    fn broke(&mut self, cause: &io::Error);
}

enum Command {
    Add(Token, Box<dyn Stream>),
    Wake(Token),
    Close(Token),
    Stop,
}

#[derive(Clone)]
struct Mailbox {
    commands: mpsc::Sender<Command>,
    waker: Arc<Waker>,
}

impl Mailbox {
    /// A thread that has stopped has dropped its streams, so no command matters to it.
    fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

/// A stream that a thread is driving. Dropping this closes it.
pub(crate) struct Handle {
    mailbox: Mailbox,
    token: Token,
}

impl Handle {
    pub fn wake(&self) {
        self.mailbox.send(Command::Wake(self.token));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.mailbox.send(Command::Close(self.token));
    }
}

struct Thread {
    mailbox: Mailbox,
    ended: oneshot::Receiver<()>,
}

/// Which reads a stream carries. Each lane has its own threads: the kernel runs a thread that has
/// slept at once, but a busy one only when its turn comes, which takes milliseconds.
#[derive(Clone, Copy)]
enum Lane {
    Bulk,
    Express,
}

/// A stream's place among the threads.
#[derive(Clone, Copy)]
pub(crate) struct Seat(Lane, usize);

pub(crate) struct Pool {
    workers: Workers,
    /// Each thread of each lane is started when it gets its first stream.
    threads: Mutex<Vec<[Option<Thread>; 2]>>,
    seats: [AtomicUsize; 2],
}

impl Pool {
    pub fn new(workers: Workers, threads: usize) -> Self {
        let threads = Mutex::new((0..threads).map(|_| [None, None]).collect());
        Self { workers, threads, seats: Default::default() }
    }

    /// Seats for a connection's streams, which lie on different threads as far as they can.
    pub fn reserve(&self, streams: usize) -> impl Iterator<Item = Seat> + use<> {
        let reserve = |lane, count| {
            let first = self.seats[lane as usize].fetch_add(count, Ordering::Relaxed);
            (first..first + count).map(move |number| Seat(lane, number))
        };
        let express = (streams / 2).min(EXPRESS_STREAMS);
        reserve(Lane::Bulk, streams - express).chain(reserve(Lane::Express, express))
    }

    pub fn drive(
        &self,
        Seat(lane, seat): Seat,
        stream: impl Stream + 'static,
    ) -> io::Result<Handle> {
        let mut threads = self.threads.lock();
        let index = seat.checked_rem(threads.len());
        let index = index.ok_or_else(|| io::Error::other("the transport has stopped"))?;
        let thread = match &mut threads[index][lane as usize] {
            Some(thread) => thread,
            unstarted => unstarted.insert(self.start(lane, index)?),
        };
        thread.mailbox.send(Command::Add(Token(seat), Box::new(stream)));
        Ok(Handle { mailbox: thread.mailbox.clone(), token: Token(seat) })
    }

    fn start(&self, lane: Lane, index: usize) -> io::Result<Thread> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), MAILBOX)?);
        let (sender, commands) = mpsc::channel();
        let (_alive, ended) = oneshot::channel();
        let mut driver = Driver {
            poll,
            commands,
            streams: HashMap::new(),
            ready: VecDeque::new(),
            scratch: Scratch::new(),
            _waker: waker.clone(),
            _alive,
        };
        let name = match lane {
            Lane::Bulk => format!("tcp-{index}"),
            Lane::Express => format!("tcp-x-{index}"),
        };
        self.workers.spawn(&name, move || driver.run())?;
        Ok(Thread { mailbox: Mailbox { commands: sender, waker }, ended })
    }

    pub async fn stop(&self) {
        for ended in self.tell_to_stop() {
            let _ = ended.await;
        }
    }

    fn tell_to_stop(&self) -> Vec<oneshot::Receiver<()>> {
        let stop = |thread: Thread| {
            thread.mailbox.send(Command::Stop);
            thread.ended
        };
        self.threads.lock().drain(..).flatten().flatten().map(stop).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.tell_to_stop();
    }
}

struct Seated {
    stream: Box<dyn Stream>,
    is_ready: bool,
    /// No further event will come, so only a call that fails may end its turns.
    has_hung_up: bool,
}

struct Driver {
    poll: Poll,
    commands: mpsc::Receiver<Command>,
    streams: HashMap<Token, Seated>,
    ready: VecDeque<Token>,
    scratch: Scratch,
    /// Closing it would take back the event that announces the last command.
    _waker: Arc<Waker>,
    _alive: oneshot::Sender<()>,
}

impl Driver {
    fn run(&mut self) {
        let mut events = Events::with_capacity(256);
        loop {
            let timeout = (!self.ready.is_empty()).then_some(Duration::ZERO);
            if let Err(error) = self.poll.poll(&mut events, timeout) {
                assert_eq!(error.kind(), io::ErrorKind::Interrupted, "epoll failed: {error}");
            }
            for event in &events {
                if let Some(seated) = self.streams.get_mut(&event.token()) {
                    seated.has_hung_up |= event.is_read_closed() || event.is_error();
                }
                self.make_ready(event.token());
            }
            while let Ok(command) = self.commands.try_recv() {
                match command {
                    Command::Add(token, stream) => self.add(token, stream),
                    Command::Wake(token) => self.make_ready(token),
                    Command::Close(token) => drop(self.streams.remove(&token)),
                    Command::Stop => return,
                }
            }
            if let Some(token) = self.ready.pop_front() {
                self.give_turn(token);
            }
        }
    }

    fn add(&mut self, token: Token, mut stream: Box<dyn Stream>) {
        let interest = Interest::READABLE | Interest::WRITABLE;
        match self.poll.registry().register(stream.socket(), token, interest) {
            Ok(()) => {
                self.streams.insert(token, Seated { stream, is_ready: false, has_hung_up: false });
            }
            Err(cause) => stream.broke(&cause),
        }
    }

    fn make_ready(&mut self, token: Token) {
        if let Some(seated) = self.streams.get_mut(&token)
            && !std::mem::replace(&mut seated.is_ready, true)
        {
            self.ready.push_back(token);
        }
    }

    fn give_turn(&mut self, token: Token) {
        // Taken out, so that a panic closes this stream and the restarted thread keeps the others.
        let Some(mut seated) = self.streams.remove(&token) else { return };
        match seated.stream.turn(&mut self.scratch) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => seated.is_ready = false,
            Err(cause) => return seated.stream.broke(&cause),
            Ok(Socket::Spent) if !seated.has_hung_up => seated.is_ready = false,
            Ok(_) => self.ready.push_back(token),
        }
        self.streams.insert(token, seated);
    }
}
