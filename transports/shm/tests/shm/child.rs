//! This test binary, run again as a producer or a consumer whose control link is its stdin.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Side, Subject, contiguous};
use kvferry_engine::transport::{self, Caller, GrantId, Producer, TransportError, async_trait};
use kvferry_shm::Shm;

pub const REGION_BYTES: u64 = 3 << 20;
pub const PRODUCER_SEED: u64 = 1;
const PART: &str = "KVFERRY_TEST_PART";
const NOBODY: u32 = 65_534;

/// Runs the calling test again in a child, which `play_part` turns into what `words` say.
pub fn spawn(words: &str, link: UnixStream) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(PART, words)
        .stdin(OwnedFd::from(link))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// In a child, plays its part and exits. A consumer prints what came of its read.
pub fn play_part() {
    let Ok(words) = std::env::var(PART) else { return };
    let is = |word| words.split(' ').any(|found| found == word);
    if is("unprivileged") {
        drop_privileges(!is("undumpable"));
    }
    if is("confined") {
        forbid_process_vm_readv();
    }
    let link = Wire(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    let subject = if is("shared") { crate::shared_memory() } else { Subject::new(Shm) };
    let subject = subject.options(serde_json::json!({ "allow_ptrace": is("traceable") }));
    if is("producer") {
        subject.run(produce(&subject, link));
    } else {
        let result = subject.run(consume(&subject, link));
        eprint!("{}", result.map_or_else(|error| error.to_string(), |()| "read".into()));
    }
    std::process::exit(0);
}

async fn produce(subject: &Subject, link: Wire) {
    let producer = Side::start(subject, &[REGION_BYTES], PRODUCER_SEED);
    let (service, _) = producer.serve();
    while let Ok(request) = link.receive() {
        link.send(&service.answer(request).await.unwrap());
    }
}

async fn consume(subject: &Subject, link: Wire) -> Result<(), TransportError> {
    subject.start()?;
    let consumer = Side::start(subject, &[REGION_BYTES], 2);
    let connection = consumer.endpoint.connect(link.into_producer()).await?;
    let (read, _fence) = transport::Read::new(GrantId(1), contiguous(0, 0, REGION_BYTES));
    connection.read(read).await?;
    consumer.assert_holds(&Side::start(subject, &[REGION_BYTES], PRODUCER_SEED).regions, "read");
    Ok(())
}

/// Root may read any process, whatever Yama says.
fn drop_privileges(is_dumpable: bool) {
    // SAFETY: these calls take integers.
    unsafe {
        if libc::geteuid() == 0 {
            assert_eq!((libc::setgid(NOBODY), libc::setuid(NOBODY)), (0, 0));
        }
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, libc::c_ulong::from(is_dumpable)), 0);
    }
}

/// As a container's seccomp profile does.
fn forbid_process_vm_readv() {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as u64, &program),
            0
        );
    }
}

/// A control link between two processes.
pub struct Wire(pub UnixStream);

impl Wire {
    pub fn into_producer(self) -> Producer {
        let regions = vec![Region::allocate(REGION_BYTES).unwrap().info()];
        Producer::new(Ipv4Addr::LOCALHOST.into(), regions, Arc::new(self))
    }

    fn send(&self, message: &[u8]) {
        (&self.0).write_all(&[&message.len().to_ne_bytes(), message].concat()).unwrap();
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len)?;
        let mut message = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut message).map(|()| message)
    }
}

#[async_trait]
impl Caller for Wire {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        self.send(&request);
        Ok(self.receive().unwrap())
    }
}
