//! Who may pass for a replica, and where a client can make one go.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use emberd_proto::codec;
use emberd_proto::replica::{FromPeer, Sought, ToPeer};
use emberd_proto::session::{SessionOptions, SessionReply, SessionRequest};
use emberd_testkit::{PATIENCE, ReplicaSet, eventually, rig};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;
use sha2::Sha256;

use super::{SESSIONS, cell, create, eval, home, red, shared, trio};

const OUR_NONCE: [u8; 16] = [7; _];

fn proof(secret: &str, role: &str, nonce: [u8; 16], listener: SocketAddr) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    let terms = format!("{role} {} {}", listener.ip(), listener.port());
    mac.chain_update(OUR_NONCE)
        .chain_update(nonce)
        .chain_update(terms)
        .finalize()
        .into_bytes()
        .to_vec()
}

/// What the first shared replica answers to `request`, after the proof that `prove` makes.
fn answer(request: &ToPeer, prove: impl FnOnce([u8; 16]) -> Vec<u8>) -> Option<FromPeer> {
    let mut stream = TcpStream::connect(shared().0.address(0)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&[b"EMBRPEE\x01", &OUR_NONCE[..]].concat()).unwrap();
    let mut nonce = [0; _];
    stream.read_exact(&mut nonce).unwrap();
    stream.write_all(&[prove(nonce), codec::encode(request).unwrap()].concat()).unwrap();
    stream.read_exact(&mut [0; 32]).ok()?;
    codec::read_blocking(&mut stream).ok()
}

#[test]
fn only_a_fresh_proof_of_the_secret_for_this_address_is_answered() {
    let (id, set, secret) = (create(&trio("red")[0]), &shared().0, ReplicaSet::SECRET);
    let get = |owner: &str| ToPeer::Session {
        owner: owner.into(),
        request: SessionRequest::Get { id: id.clone() },
    };
    let right = |nonce| proof(secret, "dialler", nonce, set.address(0));
    let mut used = Vec::new();
    let answered = answer(&get("keys.red"), |nonce| {
        used = right(nonce);
        used.clone()
    });
    assert!(
        matches!(answered, Some(FromPeer::Reply(Ok(SessionReply::Session(_))))),
        "{answered:?}"
    );
    assert!(matches!(answer(&get("keys.nobody"), right), Some(FromPeer::Reply(Err(_)))));

    assert_eq!(answer(&get("keys.red"), |_| used), None, "a replay");
    for (secret, role, place) in
        [("secret-red", "dialler", 0), (secret, "listener", 0), (secret, "dialler", 1)]
    {
        let wrong = |nonce| proof(secret, role, nonce, set.address(place));
        assert_eq!(answer(&get("keys.red"), wrong), None, "{secret} {role} {place}");
    }
}

#[test]
fn a_replica_that_offers_tls_gets_nothing_in_the_clear() {
    let address = shared().0.address(0);
    let ours: [u8; 16] = *b"\x02TLS13\x80\0\x80-------";
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&[b"EMBRPEE\x01", &ours[..]].concat()).unwrap();
    let mut theirs = [0; 16];
    stream.read_exact(&mut theirs).unwrap();
    let mac = Hmac::<Sha256>::new_from_slice(ReplicaSet::SECRET.as_bytes()).unwrap();
    let terms = format!("dialler {} {}", address.ip(), address.port());
    let proof = mac.chain_update(ours).chain_update(theirs).chain_update(terms).finalize();
    let find = ToPeer::Find { owner: "keys.red".into(), sought: Sought::Tether(1) };
    stream.write_all(&[&proof.into_bytes()[..], &codec::encode(&find).unwrap()].concat()).unwrap();
    let mut answer = [0; 35];
    stream.read_exact(&mut answer).unwrap();
    assert_ne!(answer[..32], [0; 32], "the proof was refused");
    assert_eq!(answer[32..], [0x15, 3, 3], "it is no TLS alert");
}

/// As a replica would ask whose view of the set is out of date.
#[test]
fn a_replica_declines_to_make_a_session_that_another_has() {
    let right = |nonce| proof(ReplicaSet::SECRET, "dialler", nonce, shared().0.address(0));
    let (http, owner) = (&trio("blue")[0], || "keys.blue".to_owned());
    let is_elsewhere = |id: &String| {
        cell(http, id, "").json();
        let find = ToPeer::Find { owner: owner(), sought: Sought::Session(id.clone()) };
        answer(&find, right) == Some(FromPeer::Found(false))
    };
    let taken = (0..25).map(|number| format!("taken-{number}")).find(is_elsewhere).unwrap();
    let create = |id: &str| {
        let request =
            SessionRequest::Create { id: Some(id.into()), options: SessionOptions::default() };
        answer(&ToPeer::Session { owner: owner(), request }, right)
    };
    assert_eq!(create(&taken), Some(FromPeer::Declined));
    assert!(matches!(create("free"), Some(FromPeer::Reply(Ok(_)))));
}

#[test]
fn a_listener_without_the_secret_is_told_nothing() {
    let set = ReplicaSet::default();
    let listener = TcpListener::bind(set.address(1)).unwrap();
    let impostor = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 24]).unwrap();
        stream.write_all(&OUR_NONCE).unwrap();
        let (mut its_proof, mut rest) = ([0; 32], Vec::new());
        stream.read_exact(&mut its_proof).unwrap();
        stream.write_all(&its_proof).unwrap();
        stream.read_to_end(&mut rest).unwrap();
        (listener, rest)
    });
    let daemon = home(&set, 0, 2).serve();
    let (_still_listening, told) = impostor.join().unwrap();
    assert_eq!(told, b"");
    cell(&red(&daemon), "any", "1").refused(503);
    eventually("it is logged", || daemon.log().contains("`replicas.secret` differs"));
    assert!(!daemon.log().contains(ReplicaSet::SECRET));
}

#[test]
fn a_key_reaches_only_its_own_sessions_and_profiles_on_every_replica() {
    let (reds, blues) = (trio("red"), trio("blue"));
    for id in [&create(&reds[0]), "ours"] {
        cell(&reds[0], id, "x = 'red'; open('a', 'w').close()").json();
        for blue in &blues {
            assert!(blue.get(SESSIONS).json()["sessions"][id].is_null());
            for (method, rest) in
                [("GET", ""), ("GET", "/files/a"), ("PUT", "/files/a"), ("DELETE", "")]
            {
                blue.send(method, &format!("{SESSIONS}/{id}{rest}"), b"").refused(404);
            }
        }
        assert_eq!(cell(&blues[1], id, "x").json()["error"]["name"], "NameError");
        assert_eq!(eval(&reds[2], id, "x"), "'red'");
    }
    for green in trio("green") {
        green.post(SESSIONS, &json!({"session_id": "big", "profile": "default"})).refused(403);
    }
}

#[test]
fn an_id_that_spells_an_address_is_only_a_name() {
    let address = shared().0.address(5);
    let trap = TcpListener::bind(address).unwrap();
    trap.set_nonblocking(true).unwrap();
    let SocketAddr::V4(v4) = address else { unreachable!() };
    let http = &trio("red")[0];
    let unique = "00000000-0000-4000-8000-000000000000";
    let packed = format!("{unique}.{:08x}{:04x}", v4.ip().to_bits(), v4.port());
    cell(http, &packed, "1").refused(410);
    for id in [address.to_string(), format!("{unique}.{address}"), format!("a@{address}")] {
        assert_eq!(eval(http, &id, "1"), "1");
    }
    assert_eq!(trap.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_mistake_in_the_settings_is_named_without_the_secret() {
    let long = "hush".repeat(8);
    for (toml, expected) in [
        ("[replicas]\npeers = 'a'".into(), "needs a `replicas.secret`"),
        ("[replicas]\npeers = 'a'\nsecret = 'hush'".into(), "at least 32 characters"),
        ("[replicas]\npeers = ['a', 'http://b']".into(), "\"http://b\" is not HOST or HOST:PORT"),
        (
            format!("api_key = '{long}'\n[replicas]\npeers = 'a'\nsecret = '{long}'"),
            "`replicas.secret` is the same as `api_key`",
        ),
    ] {
        let exited = rig!(EmbeddedRecycle).home().config(&toml).cli(["config", "--serve"]);
        let said = exited.failed(125);
        assert!(said.contains(expected) && !said.contains("hush"), "{said}");
    }
}
