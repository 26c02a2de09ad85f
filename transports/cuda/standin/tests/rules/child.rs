//! A second process, which repeats the test up to the call that starts it.

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Output, Stdio};

use kvferry_cuda_standin::Setting;

const IS_CHILD: &str = "KVFERRY_TEST_CHILD";
const PASSED: i32 = 42;

pub type Variables<'a> = &'a [(String, String)];

pub fn variable(name: &str, value: &str) -> (String, String) {
    (name.into(), value.into())
}

pub fn settings(settings: &[Setting]) -> Vec<(String, String)> {
    settings.iter().map(|setting| setting.variable()).collect()
}

fn command(variables: Variables, body: impl FnOnce()) -> Command {
    if std::env::var_os(IS_CHILD).is_some() {
        let no_core_dump = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a local.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core_dump) };
        body();
        process::exit(PASSED);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command.arg(std::thread::current().name().unwrap());
    command.env(IS_CHILD, "1").envs(variables.iter().cloned()).stdout(Stdio::null());
    command
}

pub fn output_of(variables: Variables, body: impl FnOnce()) -> Output {
    command(variables, body).output().unwrap()
}

pub fn passes_with(variables: Variables, body: impl FnOnce()) {
    let output = output_of(variables, body);
    assert_eq!(output.status.code(), Some(PASSED), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Killed on drop.
pub struct Child {
    process: process::Child,
    pub link: Link,
}

impl Child {
    /// The child stays after `body` until it is killed, or its parent ends.
    pub fn start(variables: Variables, body: impl FnOnce(&mut Link)) -> Self {
        let mut command = command(variables, || {
            let mut link = Link(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
            body(&mut link);
            link.0.read_to_end(&mut Vec::new()).unwrap();
        });
        let (ours, theirs) = UnixStream::pair().unwrap();
        Self { process: command.stdin(OwnedFd::from(theirs)).spawn().unwrap(), link: Link(ours) }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub struct Link(UnixStream);

/// A control message that holds one descriptor.
#[repr(C)]
struct Rights(libc::cmsghdr, i32);

impl Link {
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn receive<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).expect("the other process has failed");
        bytes
    }

    /// Returns once the other side has called this too.
    pub fn meet(&mut self) {
        self.send(&[0]);
        self.receive::<1>();
    }

    pub fn send_descriptor(&mut self, fd: i32) {
        // SAFETY: the message is whole.
        self.with_rights(fd, |socket, message| unsafe { libc::sendmsg(socket, message, 0) });
    }

    pub fn receive_descriptor(&mut self) -> OwnedFd {
        // SAFETY: the message is whole, and the descriptor that it brings is new.
        unsafe {
            let flags = libc::MSG_CMSG_CLOEXEC;
            let fd = self.with_rights(-1, |socket, message| libc::recvmsg(socket, message, flags));
            OwnedFd::from_raw_fd(fd)
        }
    }

    fn with_rights(&self, fd: i32, pass: impl FnOnce(i32, &mut libc::msghdr) -> isize) -> i32 {
        let (cmsg_level, cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let cmsg_len = size_of::<libc::cmsghdr>() + size_of::<i32>();
        let mut rights = Rights(libc::cmsghdr { cmsg_len, cmsg_level, cmsg_type }, fd);
        let mut byte = 0_u8;
        let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let mut message = libc::msghdr {
            msg_name: std::ptr::null_mut(),
            msg_namelen: 0,
            msg_iov: &raw mut data,
            msg_iovlen: 1,
            msg_control: (&raw mut rights).cast(),
            msg_controllen: size_of::<Rights>(),
            msg_flags: 0,
        };
        assert_eq!(pass(self.0.as_raw_fd(), &mut message), 1);
        rights.1
    }
}
