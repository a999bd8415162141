//! The daemon's side of systemd's protocols. `tests/vm` has it under the real systemd.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;

use emberd_testkit::host::Signal;
use emberd_testkit::{Daemon, Exited, Home, PATIENCE, rig};

/// Listens on each address up to `--`, and hands the sockets to the command after it.
const ACTIVATOR: &str = r#"
import os, socket, sys
split = sys.argv.index("--")
sockets = []
for address in sys.argv[1:split]:
    if address == "udp":
        sockets.append(socket.socket(type=socket.SOCK_DGRAM))
    elif address.startswith("/"):
        sockets.append(socket.create_server(address, family=socket.AF_UNIX))
    else:
        sockets.append(socket.create_server((address, 0)))
    sockets[-1].set_inheritable(True)
assert [each.fileno() for each in sockets] == list(range(3, 2 + split))
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(sockets)))
os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
"#;

fn activate(home: Home, addresses: &[&str]) -> Result<Daemon, Exited> {
    let (python, socket) = (home.python().to_owned(), home.socket().to_owned());
    let activator = [python.to_str().unwrap(), "-c", ACTIVATOR, socket.to_str().unwrap()];
    home.unset("EMBERD_PORT").try_serve_under(&[&activator, addresses, &["--"]].concat())
}

#[test]
fn the_manager_hears_of_readiness_life_and_the_stop() {
    let home = rig!(EmbeddedRecycle).home();
    let path = home.folder().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut message = [0; 256];
        loop {
            match manager.recv(&mut message) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                length => return String::from_utf8_lossy(&message[..length.unwrap()]).into_owned(),
            }
        }
    };
    let mut daemon = home.set("NOTIFY_SOCKET", path).set("WATCHDOG_USEC", "600000").serve();
    assert!(hear().starts_with("READY=1\nSTATUS=embedded, reuse = recycle"));
    assert_eq!([hear(), hear()], ["WATCHDOG=1\n"; 2]);
    emberd_testkit::host::signal(daemon.pid(), Signal::SIGTERM);
    while hear() != "STOPPING=1\n" {}
    assert!(daemon.wait().success());
}

#[test]
fn an_activated_socket_is_served_and_left_in_place_and_no_port_is_opened() {
    let mut daemon = activate(rig!(EmbeddedRecycle).home(), &[]).unwrap();
    assert_eq!(daemon.run("print(1)").ok(), "1\n");
    assert_eq!(daemon.status().http_address, None);
    assert!(daemon.kill(Signal::SIGTERM).success());
    assert!(daemon.socket().exists());
}

#[test]
fn an_activated_port_is_served() {
    let daemon = activate(rig!(EmbeddedRecycle).home(), &["127.0.0.2"]).unwrap();
    let url = format!("http://{}", daemon.status().http_address.unwrap());
    // It is still the same one after a restart in place.
    daemon.cli(["restart"]).ok();
    assert!(url.starts_with("http://127.0.0.2:"), "{url}");
    assert_eq!(daemon.cli(["--url", &url, "run", "-c", "print(1)"]).ok(), "1\n");
}

#[test]
fn sockets_that_cannot_be_served_safely_are_refused() {
    for (addresses, reason) in [
        (&["0.0.0.0"][..], "without a key"),
        (&["udp"], "it does not listen"),
        (&["127.0.0.1", "127.0.0.1"], "one TCP port at most"),
    ] {
        let exited = activate(rig!(EmbeddedRecycle).home(), addresses).unwrap_err();
        assert!(exited.failed(125).contains(reason), "{exited}");
    }
}
