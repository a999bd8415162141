//! Resolves a name once, and connects only to an address that has been checked.

use std::io;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::select_ok;
use hyper::StatusCode;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use crate::types::{AllowList, Destination, Host};

pub(super) const CONNECT_TIME: Duration = Duration::from_secs(20);
/// How long an address has to itself before the next is tried too (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MOST_ADDRESSES: usize = 4;

/// A lookup holds a thread that the whole daemon needs, and cannot be cancelled.
static LOOKUPS: Semaphore = Semaphore::const_new(128);
/// How many of those one container may have.
pub(super) const LOOKUP_SHARE: usize = 4;
/// All sandboxes together leave the daemon most of its descriptors.
static CONNECTIONS: LazyLock<Semaphore> = LazyLock::new(|| {
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
    Semaphore::new(files.min(1 << 16) as usize / (2 * MOST_ADDRESSES))
});

/// Why a request was not passed on. The text is for the program and the log alike.
#[derive(Debug)]
pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

/// A connection, and its share of the daemon's descriptors.
pub(super) struct Upstream {
    pub(super) stream: TcpStream,
    pub(super) permit: SemaphorePermit<'static>,
}

pub(super) async fn dial(
    allowed: &AllowList,
    lookups: &Arc<Semaphore>,
    to: &Destination,
) -> Result<Upstream, Refusal> {
    allowed.admit(to).map_err(|why| Refusal(StatusCode::FORBIDDEN, why))?;
    let attempt = async {
        let found = resolve(&to.host, lookups).await.map_err(|error| unreachable(to, &error))?;
        let addresses = admitted(allowed, to, found, is_own)?;
        let permit = CONNECTIONS.acquire().await.expect("it is never closed");
        let stream = connect(addresses, to.port).await.map_err(|error| unreachable(to, &error))?;
        Ok(Upstream { stream, permit })
    };
    timeout(CONNECT_TIME, attempt).await.unwrap_or_else(|_| {
        let why = format!("{to} was not reached in {} s", CONNECT_TIME.as_secs());
        Err(Refusal(StatusCode::GATEWAY_TIMEOUT, why))
    })
}

pub(super) fn unreachable(to: &Destination, error: &dyn std::error::Error) -> Refusal {
    Refusal(StatusCode::BAD_GATEWAY, format!("cannot reach {to}: {error}"))
}

async fn resolve(host: &Host, lookups: &Arc<Semaphore>) -> io::Result<Vec<IpAddr>> {
    let name = match host {
        Host::Address(address) => return Ok(vec![*address]),
        Host::Name(name) => name.clone(),
    };
    let share = lookups.clone().acquire_owned().await.expect("it is never closed");
    let permit = LOOKUPS.acquire().await.expect("it is never closed");
    let look_up = move || {
        let _held = (share, permit);
        Ok((name, 0).to_socket_addrs()?.map(|found| found.ip().to_canonical()).collect())
    };
    tokio::task::spawn_blocking(look_up).await?
}

/// The kernel binds a socket only to an address of the host's. Nothing is sent.
fn is_own(address: IpAddr) -> bool {
    let foreign = [libc::EADDRNOTAVAIL, libc::EAFNOSUPPORT].map(Some);
    !UdpSocket::bind((address, 0)).is_err_and(|error| foreign.contains(&error.raw_os_error()))
}

/// Those of a name's addresses that may be tried, of which there is at least one.
pub(super) fn admitted(
    allowed: &AllowList,
    to: &Destination,
    mut found: Vec<IpAddr>,
    is_own: impl Fn(IpAddr) -> bool,
) -> Result<Vec<IpAddr>, Refusal> {
    let mut why = format!("{to} has no address");
    found.retain(|&address| {
        allowed.admit_address(to, address, is_own(address)).map_err(|it| why = it).is_ok()
    });
    let first = *found.first().ok_or(Refusal(StatusCode::FORBIDDEN, why))?;
    // A host may lack a route to one whole family.
    if let Some(other) = found.iter().position(|it| it.is_ipv4() != first.is_ipv4()) {
        found.swap(1, other);
    }
    found.truncate(MOST_ADDRESSES);
    Ok(found)
}

async fn connect(addresses: Vec<IpAddr>, port: u16) -> io::Result<TcpStream> {
    let attempts = addresses.into_iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(HEAD_START * turn).await;
            }
            TcpStream::connect((address, port)).await
        })
    });
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
