//! The listener's certificate, which follows its files.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    /// The server's own certificate, then any intermediate ones.
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// Changes when either file is written or replaced.
type Stamp = [Option<(u64, u64, i64, i64)>; 2];

#[derive(Debug)]
struct Resolver {
    files: CertificateFiles,
    latest: Mutex<Latest>,
}

/// The last pair that was good.
#[derive(Debug)]
struct Latest {
    pair: Arc<CertifiedKey>,
    stamp: Stamp,
    /// That of the files of which the log has complained.
    refused: Option<Stamp>,
}

impl CertificateFiles {
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let latest = Latest { stamp: self.stamp(), pair: self.load()?, refused: None };
        let resolver = Resolver { files: self.clone(), latest: latest.into() };
        let mut config =
            super::server().with_no_client_auth().with_cert_resolver(Arc::new(resolver));
        config.alpn_protocols = vec![super::HTTP_1.into()];
        Ok(Arc::new(config).into())
    }

    fn stamp(&self) -> Stamp {
        [&self.chain, &self.key].map(|file| {
            file.metadata().ok().map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec()))
        })
    }

    fn load(&self) -> Result<Arc<CertifiedKey>> {
        let chain = super::read_certificates(&self.chain).context("cannot use `tls.cert`")?;
        let key = super::read_key(&self.key).context("cannot use `tls.key`")?;
        let pair = CertifiedKey::from_der(chain, key, &super::provider()).with_context(|| {
            let (key, chain) = (self.key.display(), self.chain.display());
            format!("{key} is not a key for the first certificate in {chain}")
        })?;
        Ok(pair.into())
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let mut latest = self.latest.lock();
        let stamp = self.files.stamp();
        if latest.stamp != stamp {
            match self.files.load() {
                Ok(pair) => {
                    tracing::info!("loaded a new certificate");
                    *latest = Latest { pair, stamp, refused: None };
                }
                Err(_) if latest.refused.replace(stamp) == Some(stamp) => {}
                // A renewal may have written only one of the two so far.
                Err(error) => tracing::warn!("the old certificate stays: {error:#}"),
            }
        }
        Some(latest.pair.clone())
    }
}
