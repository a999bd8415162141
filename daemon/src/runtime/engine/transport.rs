//! Connections to an engine over TCP, TLS or SSH, as Docker's own client makes them.

use std::env;
use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::process::Stdio;
use std::sync::Arc;
use std::task::{self, Poll};

use anyhow::{Context, Result, bail};
use bollard::{API_DEFAULT_VERSION, BollardRequest, Docker};
use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::RootCertStore;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio_rustls::TlsConnector;
use url::Url;

use super::connection::{ANSWER_TIME, REQUEST_SECONDS};
use crate::tls;

#[derive(Clone)]
enum Dialler {
    Tcp { host: String, port: u16, tls: Option<TlsConnector> },
    Ssh { arguments: Vec<String> },
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// One connection, as hyper's pool takes it.
struct Stream(TokioIo<Box<dyn Duplex>>);

/// A client of the engine at `address`, which is no unix socket.
pub(super) fn client(address: &str) -> Result<Docker> {
    let pool = Client::builder(TokioExecutor::new()).build(Dialler::of(address)?);
    let send = move |request: BollardRequest| {
        let response = pool.request(request);
        async { Ok(response.await?) }
    };
    let site = Some("http://engine");
    Ok(Docker::connect_with_custom_transport(send, site, REQUEST_SECONDS, API_DEFAULT_VERSION)?)
}

impl Dialler {
    fn of(address: &str) -> Result<Self> {
        let url = Url::parse(address).context("its address is not a URL")?;
        let host = url.host_str().context("its address has no host")?.trim_matches(['[', ']']);
        let is_verified = env::var_os("DOCKER_TLS_VERIFY").is_some_and(|it| !it.is_empty());
        let (usual_port, tls) = match url.scheme() {
            "ssh" => return Ok(Self::Ssh { arguments: ssh_arguments(&url, host) }),
            "tcp" | "http" if !is_verified => (2375, None),
            "tcp" | "http" | "https" => (2376, Some(connector()?)),
            other => bail!("its address starts with {other}, and not with unix, tcp or ssh"),
        };
        Ok(Self::Tcp {
            host: host.into(),
            port: url.port_or_known_default().unwrap_or(usual_port),
            tls,
        })
    }

    async fn dial(self) -> Result<Box<dyn Duplex>> {
        match self {
            Self::Tcp { host, port, tls } => {
                let stream = TcpStream::connect((&*host, port)).await?;
                // An agent's link is many small messages, and may be silent for hours.
                stream.set_nodelay(true)?;
                let probes = TcpKeepalive::new().with_time(ANSWER_TIME).with_interval(ANSWER_TIME);
                SockRef::from(&stream).set_tcp_keepalive(&probes)?;
                Ok(match tls {
                    Some(tls) => Box::new(tls.connect(host.try_into()?, stream).await?),
                    None => Box::new(stream),
                })
            }
            Self::Ssh { arguments } => {
                let mut ssh = Command::new("ssh");
                // It exits when its stdin closes.
                ssh.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
                let ssh = ssh.spawn().context("cannot run ssh")?;
                let (output, input) = ssh.stdout.zip(ssh.stdin).expect("they are pipes");
                Ok(Box::new(tokio::io::join(output, input)))
            }
        }
    }
}

fn ssh_arguments(url: &Url, host: &str) -> Vec<String> {
    let user = percent_encoding::percent_decode_str(url.username()).decode_utf8_lossy();
    let user = (!user.is_empty()).then(|| format!("-l{user}"));
    let options = ["-T", "-oBatchMode=yes", "-oServerAliveInterval=20"].map(String::from);
    let options = options.into_iter().chain(user).chain(url.port().map(|port| format!("-p{port}")));
    options.chain(["--", host, "docker", "system", "dial-stdio"].map(String::from)).collect()
}

/// With the files in `DOCKER_CERT_PATH`. An engine that asks for no certificate needs only `ca.pem`.
fn connector() -> Result<TlsConnector> {
    let folder = env::var_os("DOCKER_CERT_PATH").filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = folder.or_else(super::addresses::config_folder).unwrap_or_default();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(tls::read_certificates(&folder.join("ca.pem"))?);
    let (config, own) = (tls::client().with_root_certificates(roots), folder.join("cert.pem"));
    let config = if own.exists() {
        let key = tls::read_key(&folder.join("key.pem"))?;
        config.with_client_auth_cert(tls::read_certificates(&own)?, key)?
    } else {
        config.with_no_client_auth()
    };
    Ok(Arc::new(config).into())
}

impl tower_service::Service<Uri> for Dialler {
    type Response = Stream;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, Result<Stream>>;

    fn poll_ready(&mut self, _: &mut task::Context) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let dialled = self.clone().dial();
        Box::pin(async { Ok(Stream(TokioIo::new(dialled.await?))) })
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        to: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, to)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_an_ssh_address_becomes_an_option() {
        let url = Url::parse("ssh://-oProxyCommand%3Dx@-host:2222").unwrap();
        let arguments = ssh_arguments(&url, url.host_str().unwrap())[3..].join(" ");
        assert_eq!(arguments, "-l-oProxyCommand=x -p2222 -- -host docker system dial-stdio");
    }
}
