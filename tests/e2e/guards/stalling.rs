//! A program cannot stall or bloat its agent, or use up what its user shares with the agent.

use emberd_proto::Status;
use emberd_testkit::{Rig, in_every_mode, in_modes};

use crate::probe::probe;

in_every_mode!(
    what_could_block_another_process_is_unavailable,
    a_bloated_report_is_the_programs_own_failure,
    starting_subprocesses_does_not_count_memory_twice,
);
in_modes!([unprivileged = Unprivileged]: forks_that_end_do_not_count_memory_twice);

fn what_could_block_another_process_is_unavailable(rig: &Rig) {
    let ran = rig.run(probe(
        r#"
import fcntl, resource, shutil, socket, struct
write("a", b"copied")
near, far = socket.socketpair()
with open("a", "rb") as file:
    print(attempt(__import__('posix').sendfile, 1, file.fileno(), 0, 1), near.sendfile(file), far.recv(9))
    print(attempt(fcntl.fcntl, file, fcntl.F_SETLEASE, fcntl.F_RDLCK), read(shutil.copy("a", "b")))
tcp = socket.socket()
tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 60))
tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
print(*(tcp.getsockopt(socket.SOL_SOCKET, it) for it in (socket.SO_LINGER, socket.SO_KEEPALIVE)))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print(resource.getrlimit(resource.RLIMIT_CORE), resource.getrlimit(resource.RLIMIT_NOFILE)[1] <= 4096)
"#,
    ));
    assert_eq!(ran.ok(), "ENOSYS 6 b'copied'\nEPERM b'copied'\n0 1\n(1, 1) True\n");
}

fn a_bloated_report_is_the_programs_own_failure(rig: &Rig) {
    let ran = rig.run(
        r#"
import os
def field(data): return len(data).to_bytes(4, "little") + data
with open(200, "wb", closefd=False) as control:
    control.write(field(b"".join(map(field, [b"exception", b"E", b"", b"0", b"\n" * (11 << 20)]))))
os.read(200, 1)
"#,
    );
    ran.ended(Status::Killed);
}

fn starting_subprocesses_does_not_count_memory_twice(rig: &Rig) {
    let code =
        "import subprocess\nheld = b'x' * (80 << 20)\nfor _ in range(60): subprocess.run('true')";
    rig.run(probe(code).memory_mb(128)).ok();
}

fn forks_that_end_do_not_count_memory_twice(rig: &Rig) {
    let code = "import time
held = b'x' * (115 << 20)
for turn in range(100):
    for _ in range(2):
        if not os.fork():
            b'x' * (400 << 10)
            time.sleep(turn / 10_000)
            os._exit(0)
    os.wait(), os.wait()";
    rig.run(probe(code).memory_mb(128)).ok();
}
