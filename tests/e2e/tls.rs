//! HTTPS on the daemon's port, and to the servers that it reports to.

use std::path::Path;

use emberd_testkit::{Daemon, Exited, Home, eventually, host, rig};

use crate::certificates::{Authority, Pair, Servers};

fn home() -> Home {
    rig!(EmbeddedRecycle).home().set("EMBERD_PROFILE", "default")
}

fn install(home: &Home, Pair { certificate, key }: &Pair) {
    home.write("cert.pem", certificate);
    home.write("key.pem", key);
}

fn with_tls(home: Home) -> Home {
    home.set("EMBERD_TLS_CERT", "cert.pem").set("EMBERD_TLS_KEY", "key.pem")
}

fn serve() -> (Daemon, Authority) {
    let home = home();
    let authority = Authority::new(&home, "authority");
    install(&home, &authority.issue("127.0.0.1"));
    (with_tls(home).set("EMBERD_CA_FILE", &authority.file).serve(), authority)
}

fn url(daemon: &Daemon) -> String {
    format!("https://{}", daemon.address())
}

fn status(daemon: &Daemon, roots: &Path) -> Exited {
    let mut command = daemon.command();
    Exited::of(command.env("EMBERD_CA_FILE", roots).args(["status", "--url", &url(daemon)]), b"")
}

#[test]
fn curl_the_commands_and_the_sdk_reach_the_daemon() {
    let (daemon, authority) = serve();
    let mut curl = daemon.program("curl");
    curl.args(["--silent", "--json", r#"{"code": "print(6 * 7)"}"#, "--cacert"])
        .arg(&authority.file);
    assert_eq!(Exited::of(curl.arg(url(&daemon) + "/api/v1/runs"), b"").json()["stdout"], "42\n");

    // More than the sockets hold, so that TLS has to keep some back.
    let (echo, text) = ("import sys; print(end=sys.stdin.read())", "é\n".repeat(2_000_000));
    let mut run = daemon.command();
    assert!(
        Exited::of(run.args(["run", "--url", &url(&daemon), "-c", echo]), text.as_bytes()).ok()
            == text
    );
    assert!(status(&daemon, &authority.file).ok().contains("\nhttps    127.0.0.1:"));

    let code = "import asyncio, emberd\nprint(emberd.run('print(1)').stdout, end='')\n\
        async def main():\n    async with emberd.AsyncClient() as client:\n        \
        print((await client.run('print(2)')).stdout, end='')\nasyncio.run(main())";
    let mut python = daemon.program(host::venv_python());
    python.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../sdk/python/src"));
    assert_eq!(
        Exited::of(python.env("EMBERD_URL", url(&daemon)).args(["-c", code]), b"").ok(),
        "1\n2\n"
    );

    let plain = daemon.http().get("/health");
    assert_eq!(plain.status, 400);
    let told = daemon.cli(["status", "--url", &daemon.url()]);
    assert!(told.failed(125).contains("hint: start the URL with https://"), "{told}");
}

#[test]
fn a_new_certificate_is_shown_at_once_and_a_bad_one_is_refused() {
    let (daemon, authority) = serve();
    let next = Authority::new(&daemon, "next");
    let refusal = |roots| status(&daemon, roots).failed(125).to_owned();
    assert!(refusal(&next.file).contains("hint: set EMBERD_CA_FILE"));

    let renewed = next.issue("127.0.0.1");
    daemon.write("cert.pem", &renewed.certificate);
    status(&daemon, &authority.file).ok();
    eventually("half a renewal is logged", || daemon.log().contains("the old certificate stays"));
    // As Notepad saves it.
    daemon.write("key.pem", format!("\u{feff}{}", renewed.key.replace('\n', "\r\n")));
    status(&daemon, &next.file).ok();

    install(&daemon, &next.issue("elsewhere.test"));
    assert!(refusal(&next.file).contains("not valid for name"));
    install(&daemon, &next.issue_until("127.0.0.1", 2001));
    assert!(refusal(&next.file).contains("expired"));
}

#[test]
fn a_mistake_in_the_files_is_named() {
    let scratch = home();
    let authority = Authority::new(&scratch, "authority");
    let (Pair { certificate, key }, other) = (authority.issue("a"), authority.issue("a"));
    for (certificate, key, expected) in [
        (&certificate, &other.key, "is not a key for the first certificate"),
        (&key, &certificate, "cert.pem holds no certificate"),
        (&certificate, &certificate, "key.pem holds no unencrypted private key"),
    ] {
        let home = with_tls(home());
        install(&home, &Pair { certificate: certificate.clone(), key: key.clone() });
        let refusal = home.try_serve().unwrap_err();
        assert!(refusal.stderr.contains(expected), "{refusal}");
    }
    for (name, expected) in
        [("EMBERD_TLS_CERT", "only one of"), ("EMBERD_CA_FILE", "cannot use `ca_file`")]
    {
        let refusal = home().set(name, "absent.pem").try_serve().unwrap_err();
        assert!(refusal.stderr.contains(expected), "{refusal}");
    }
}

#[test]
fn alerts_and_traces_go_only_to_a_server_that_proves_its_name() {
    let scratch = home();
    let authority = Authority::new(&scratch, "authority");
    let servers = Servers::start(&scratch, &authority);
    for name in ["good", "misnamed", "expired", "untrusted"] {
        let url = format!("https://localhost:{}", servers.ports[name]);
        let home =
            home().set("EMBERD_CA_FILE", &authority.file).set("EMBERD_TRACES_ENDPOINT", &url);
        let daemon = home.set("EMBERD_ALERTS_WEBHOOK", url + "/hook").serve();
        daemon.run("import ctypes; ctypes.CDLL(None).unshare(0)").ok();
        if name == "good" {
            let heard = |path| servers.heard_by(name).iter().any(|request| request["path"] == path);
            eventually("both arrive", || heard("/hook") && heard("/v1/traces"));
        } else {
            eventually("both fail", || {
                daemon.log().matches("invalid peer certificate").count() >= 2
            });
            assert_eq!(servers.heard_by(name).len(), 0);
        }
    }
}
