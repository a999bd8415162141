//! Loopback addresses for daemons that are replicas of each other.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const PLACES: u8 = 8;

/// Places for a few replicas, which no other test or process uses.
#[derive(Debug)]
pub struct ReplicaSet {
    /// Keeps the port from anyone who would take it on every address.
    reservation: TcpListener,
}

impl Default for ReplicaSet {
    fn default() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(PLACES);
        let [.., high, low] = std::process::id().to_be_bytes();
        let first = Ipv4Addr::new(127, high, low, NEXT.fetch_add(PLACES, Relaxed));
        Self { reservation: TcpListener::bind((first, 0)).expect("a loopback address") }
    }
}

impl ReplicaSet {
    pub const SECRET: &str = "the replicas' secret, which is long enough";

    /// Where the replica at `place` listens for the others.
    pub fn address(&self, place: u8) -> SocketAddr {
        assert!(place < PLACES - 1);
        let SocketAddr::V4(first) = self.reservation.local_addr().expect("it is bound") else {
            unreachable!("it was bound to an IPv4 address");
        };
        (Ipv4Addr::from_bits(first.ip().to_bits() + 1 + u32::from(place)), first.port()).into()
    }

    /// The settings of the replica at `place`, whose peers are the first `count` places.
    pub fn variables(&self, place: u8, count: u8) -> [(&'static str, String); 5] {
        let peers: Vec<_> = (0..count).map(|place| self.address(place).ip().to_string()).collect();
        let address = self.address(place);
        [
            ("EMBERD_HOST", address.ip().to_string()),
            ("EMBERD_REPLICAS_PORT", address.port().to_string()),
            ("EMBERD_REPLICAS_PEERS", peers.join(",")),
            ("EMBERD_REPLICAS_SECRET", Self::SECRET.into()),
            ("EMBERD_REPLICAS_TIMEOUT", "60".into()),
        ]
    }
}
