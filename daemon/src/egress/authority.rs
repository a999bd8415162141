//! The certificate authority that lets the proxy read requests to a secret's hosts. Only sandboxes
//! trust it.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivateKeyDer;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::tls::{self, Trust};
use crate::types::Host;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// In every certificate that it issues.
    server_key: KeyPair,
    /// What a sandbox trusts: the daemon's roots, and this authority.
    pub(super) bundle: PathBuf,
    /// Checks the real hosts, by the daemon's roots alone.
    pub(super) connector: TlsConnector,
}

impl Authority {
    /// Keeps its key in `folder`, since sessions outlast the daemon and go on trusting it.
    pub fn open(folder: &Path, trust: &Trust) -> Result<Self> {
        let (key_file, bundle) = (folder.join("proxy-key.pem"), folder.join("proxy-bundle.pem"));
        let key = match fs::read_to_string(&key_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let key = KeyPair::generate()?;
                replace(&key_file, &key.serialize_pem(), 0o600)?;
                key
            }
            stored => KeyPair::from_pem(&stored?)?,
        };
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "emberd proxy authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(params, key)?;
        replace(&bundle, &(issuer.pem() + &trust.bundle()?), 0o444)?;
        Ok(Self { issuer, server_key: KeyPair::generate()?, bundle, connector: trust.connector()? })
    }

    /// Answers a sandbox's TLS as `host`.
    pub(super) fn acceptor(&self, host: &Host) -> Result<TlsAcceptor> {
        let mut params = CertificateParams::new([host.to_string()])?;
        params.distinguished_name.push(DnType::CommonName, "emberd proxy");
        params.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
        // From 3.13, Python refuses a certificate without these.
        params.use_authority_key_identifier_extension = true;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&self.server_key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(self.server_key.serialize_der().into());
        let mut config = tls::server().with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = vec![tls::HTTP_1.into()];
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

/// A container that has the old file mounted keeps it whole.
fn replace(file: &Path, text: &str, mode: u32) -> Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    Ok(draft.into_temp_path().persist(file)?)
}
