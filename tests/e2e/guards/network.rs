//! A sandbox has a loopback of its own, and nothing else.

use std::io::ErrorKind::WouldBlock;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::Command;

use emberd_testkit::{Exited, Rig, host, in_every_mode};

use crate::probe::probe;

in_every_mode!(listeners_outside_hear_nothing);

const CALL_EACH: &str = r#"
import socket, sys
tcp, udp, abstract = ("127.0.0.1", int(sys.argv[1])), ("127.0.0.1", int(sys.argv[2])), "\0" + sys.argv[3]
def call_each():
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"hello", udp)
    print(attempt(socket.socket().connect, tcp), attempt(socket.socket(socket.AF_UNIX).connect, abstract))
call_each()
"#;

const LISTEN_INSIDE: &str = r#"
listeners = socket.create_server(tcp), socket.create_server(abstract, family=socket.AF_UNIX)
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(udp)
call_each()
print(datagrams.recv(5), read("/proc/net/route").splitlines()[1:])
"#;

fn listeners_outside_hear_nothing(rig: &Rig) {
    let name = host::unique_name();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let unix = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    unix.set_nonblocking(true).unwrap();
    let heard = || {
        [tcp.accept().err(), udp.recv(&mut [0; 8]).err(), unix.accept().err()]
            .map(|error| error.is_none_or(|error| error.kind() != WouldBlock))
    };
    let ports = [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port());
    let args = [ports[0].to_string(), ports[1].to_string(), name];

    let ran = rig.run(probe(&[CALL_EACH, LISTEN_INSIDE].concat()).args(&args));
    assert_eq!(ran.ok(), "ECONNREFUSED ECONNREFUSED\nok ok\nb'hello' []\n");
    assert_eq!(heard(), [false; 3]);

    let code = probe(CALL_EACH).request.code;
    let unconfined = Exited::of(Command::new(host::python()).arg("-").args(&args), &code);
    assert_eq!(unconfined.ok(), "ok ok\n");
    assert_eq!(heard(), [true; 3]);
}
