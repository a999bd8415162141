//! The system call filter, tested from the policy that it is built from.

use std::collections::BTreeSet;
use std::fs;

use emberd_testkit::{Rig, in_every_mode};
use serde::Deserialize;
use syscalls::Sysno;

use crate::probe::probe;
use crate::table;

in_every_mode!(
    refused_calls_give_eperm_and_unlisted_ones_enosys,
    forbidden_arguments_give_eperm,
    threads_and_subprocesses_work_under_the_filter,
    no_namespace_can_be_made,
    only_ordinary_sockets_can_be_made,
);

/// One table of the policy, as far as these tests read it.
#[derive(Deserialize)]
struct Rule {
    calls: Vec<String>,
    #[serde(default)]
    argument: usize,
    #[serde(default)]
    none_of: Vec<i64>,
}

impl Rule {
    /// Those of the calls that this architecture has.
    fn numbers(&self) -> Vec<i32> {
        self.calls.iter().filter_map(|name| Some(name.parse::<Sysno>().ok()?.id())).collect()
    }
}

fn rules(kind: &str) -> Vec<Rule> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../agent/src/confine/syscalls.toml");
    table::parse(&fs::read_to_string(path).unwrap()).remove(kind).unwrap()
}

fn listed(kind: &str) -> BTreeSet<i32> {
    rules(kind).iter().flat_map(Rule::numbers).collect()
}

#[test]
fn the_policy_refuses_the_known_ways_out() {
    use Sysno as S;
    let refused = listed("refuse");
    let namespaces = [S::unshare, S::setns];
    let mounts = [S::mount, S::umount2, S::pivot_root, S::fsopen, S::open_tree, S::move_mount];
    let tracing = [S::ptrace, S::process_vm_readv, S::process_vm_writev, S::pidfd_getfd];
    let kernel = [S::bpf, S::perf_event_open, S::userfaultfd, S::io_uring_setup];
    let keyrings = [S::add_key, S::request_key, S::keyctl];
    for call in [&namespaces[..], &mounts, &tracing, &kernel, &keyrings].concat() {
        assert!(refused.contains(&call.id()), "{call} is not refused");
    }
}

fn refused_calls_give_eperm_and_unlisted_ones_enosys(rig: &Rig) {
    // The kernel keeps its own probes' calls from every filter.
    const UPROBES: [i32; 2] = [335, 336];
    let (allowed, refused) = (&listed("allow") | &listed("restrict"), listed("refuse"));
    let denied = (0..600).filter(|number| !allowed.contains(number) && !UPROBES.contains(number));
    let mut expected: Vec<(i32, &str)> = denied
        .map(|number| (number, if refused.contains(&number) { "EPERM" } else { "ENOSYS" }))
        .collect();
    expected.extend([(Sysno::getpid.id(), "ok"), (Sysno::close.id(), "EBADF")]);

    // No call could do anything with these arguments, were it let through.
    let code = "import sys\nfor n in sys.argv[1:]: print(attempt(syscall, int(n), *[-1] * 6))";
    let ran = rig.run(probe(code).args(expected.iter().map(|(number, _)| number.to_string())));
    assert_eq!(ran.ok().lines().count(), expected.len());
    for ((number, expected), answer) in expected.into_iter().zip(ran.stdout.lines()) {
        let name = usize::try_from(number).ok().and_then(Sysno::new);
        assert_eq!(answer, expected, "call {number}, {name:?}");
    }
}

fn forbidden_arguments_give_eperm(rig: &Rig) {
    let mut calls = Vec::new();
    for rule in rules("restrict") {
        for number in rule.numbers() {
            calls.extend(rule.none_of.iter().map(|&value| (number, rule.argument, value)));
        }
    }
    let ran = rig.run(probe(&format!(
        r"
def refused(number, position, value):
    return attempt(syscall, number, *(value * (n == position) for n in range(6))) == 'EPERM'
for number, position, value in {calls:?}:
    # The kernel ignores the upper half of these arguments, so the filter must too.
    print(*(refused(number, position, each) for each in (value, value | 1 << 32, 0)))
"
    )));
    assert!(!calls.is_empty());
    assert_eq!(ran.ok(), "True True False\n".repeat(calls.len()), "{calls:?}");
}

fn threads_and_subprocesses_work_under_the_filter(rig: &Rig) {
    let ran = rig.run(probe(&format!(
        r#"
import subprocess, sys, threading
def look():
    print(status("thread-self")["Seccomp"], attempt(syscall, {unshare}, 0), flush=True)
look()
thread = threading.Thread(target=look)
thread.start(), thread.join()
subprocess.run([sys.executable, "-c", "import ctypes; print(ctypes.CDLL(None).unshare(0))"])
"#,
        unshare = Sysno::unshare.id(),
    )));
    // Without a filter, unsharing nothing succeeds.
    assert_eq!(ran.ok(), "2 EPERM\n2 EPERM\n-1\n");
}

fn no_namespace_can_be_made(rig: &Rig) {
    let ran = rig.run(probe(&format!(
        r"
import signal
def clone(flags):
    if syscall({clone}, flags | signal.SIGCHLD, 0, 0, 0, 0) == 0:
        os._exit(0)
    os.wait()
user = {user}
print({{attempt(clone, user | other) for other in (0, {mount}, {pid}, {net})}}, attempt(clone, 0))
print(attempt(syscall, {clone3}, 0, 0))
",
        clone = Sysno::clone.id(),
        clone3 = Sysno::clone3.id(),
        user = libc::CLONE_NEWUSER,
        mount = libc::CLONE_NEWNS,
        pid = libc::CLONE_NEWPID,
        net = libc::CLONE_NEWNET,
    )));
    // A filter cannot read the flags of `clone3`, and ENOSYS makes the C library use `clone`.
    assert_eq!(ran.ok(), "{'EPERM'} ok\nENOSYS\n");
}

fn only_ordinary_sockets_can_be_made(rig: &Rig) {
    let ran = rig.run(probe(
        r"
from socket import *
print(attempt(socket, AF_INET, SOCK_RAW, IPPROTO_ICMP), attempt(socket, AF_PACKET, SOCK_RAW))
print(attempt(socket, AF_VSOCK, SOCK_STREAM), attempt(socket, AF_ALG, SOCK_SEQPACKET))
print(attempt(socket, AF_INET), attempt(socket, AF_INET, SOCK_DGRAM), attempt(socket, AF_UNIX))
print(attempt(socket, AF_INET, SOCK_STREAM, IPPROTO_SCTP))
",
    ));
    assert_eq!(ran.ok(), "EPERM EPERM\nEPERM EPERM\nok ok ok\nEPROTONOSUPPORT\n");
}

in_every_mode!(foreign_abis_are_refused);

#[cfg(target_arch = "x86_64")]
fn foreign_abis_are_refused(rig: &Rig) {
    let ran = rig.run(probe(
        r#"
import mmap
def getpid_works(number, instruction):
    if os.fork() == 0:
        page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(b"\xb8" + number.to_bytes(4, "little") + instruction + b"\xc3")  # mov eax; ret
        call = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        os._exit(call() != os.getpid())
    return os.wait()[1] == 0
int_0x80, native, x32 = b"\xcd\x80", b"\x0f\x05", 1 << 30
print(getpid_works(20, int_0x80), getpid_works(x32 | 39, native), getpid_works(39, native))
"#,
    ));
    assert_eq!(ran.ok(), "False False True\n");
}

#[cfg(target_arch = "aarch64")]
fn foreign_abis_are_refused(rig: &Rig) {
    use emberd_testkit::{Exited, host, skip};

    let script = emberd_proto::Script::new(include_str!("arm32.py"));
    let home = rig.home();
    let unconfined = Exited::of(home.program(host::python()).arg("-"), &script.request.code);
    if unconfined.ok() == "ENOEXEC\n" {
        return skip("this machine runs no 32-bit programs");
    }
    assert_eq!(unconfined.ok(), "answered\n");
    assert_eq!(rig.run(script).ok(), "refused\n");
}
