//! A certificate authority of a test's own, and HTTPS servers on loopback that have its certificates.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use emberd_testkit::{Home, host};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use serde_json::Value;

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// Its own certificate.
    pub(crate) file: PathBuf,
}

/// A certificate and its key, in PEM.
pub(crate) struct Pair {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Authority {
    pub(crate) fn new(home: &Home, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { file: home.write(format!("{name}.pem"), issuer.pem()), issuer }
    }

    pub(crate) fn issue(&self, host: &str) -> Pair {
        self.issue_until(host, 2999)
    }

    pub(crate) fn issue_until(&self, host: &str, year: i32) -> Pair {
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap().pem();
        Pair { certificate, key: key.serialize_pem() }
    }
}

/// The servers of `servers.py`.
pub(crate) struct Servers {
    child: Child,
    pub(crate) ports: BTreeMap<String, u16>,
    log: PathBuf,
}

impl Servers {
    /// `good` and `other` are sound, and `plain` has no TLS. The rest are named for their faults.
    pub(crate) fn start(home: &Home, authority: &Authority) -> Self {
        for (name, Pair { certificate, key }) in [
            ("good", authority.issue("localhost")),
            ("other", authority.issue("127.0.0.1")),
            ("misnamed", authority.issue("elsewhere.test")),
            ("expired", authority.issue_until("localhost", 2001)),
            ("untrusted", Authority::new(home, "stranger").issue("localhost")),
        ] {
            home.write(format!("servers/{name}.pem"), certificate + &key);
        }
        let folder = home.folder().join("servers");
        let mut python = Command::new(host::python());
        python.args(["-c", include_str!("servers.py")]).current_dir(&folder);
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { child, ports: serde_json::from_str(&line).unwrap(), log: folder.join("heard") }
    }

    /// The requests that the server of this name has had, each with its `path`, `headers` and `body`.
    pub(crate) fn heard_by(&self, name: &str) -> Vec<Value> {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let requests = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        requests.filter(|request| request["server"] == name).collect()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        let _ = self.child.wait();
    }
}
