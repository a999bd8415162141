//! The rules, as pure functions. No test here makes a connection or a lookup.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hyper::Method;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Network;
use super::dial::{Refusal, admitted};
use super::proxy::destination;
use crate::types::{AllowList, Host, Rule, address};

const PUBLIC: &str = "93.184.215.14";
/// A public address of the imagined host.
const OWN: &str = "93.184.215.99";

fn list(rules: &str) -> AllowList {
    AllowList::new("test", rules.split_whitespace().map(|rule| rule.parse().unwrap()))
}

/// The addresses that would be tried for `target`, were its name to resolve to `found`.
fn verdict(rules: &str, target: &str, found: &str) -> Result<String, String> {
    let (allowed, why) = (list(rules), |Refusal(_, why)| why);
    let to = destination(&Method::CONNECT, &target.parse().unwrap()).map_err(why)?;
    allowed.admit(&to)?;
    let found = match to.host {
        Host::Address(address) => vec![address],
        Host::Name(_) => found.split(' ').map(|address| address.parse().unwrap()).collect(),
    };
    let tried =
        admitted(&allowed, &to, found, |address| address.to_string() == OWN).map_err(why)?;
    Ok(tried.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_name_is_matched_whole_in_any_spelling_and_on_its_ports() {
    let rules = "Example.COM. *.cdn.test:8443 bücher.test:*";
    let allowed =
        "example.com:80 EXAMPLE.com.:443 a.cdn.test:8443 a.b.cdn.test.:8443 xn--bcher-kva.test:22";
    for target in allowed.split(' ') {
        assert_eq!(verdict(rules, target, PUBLIC).as_deref(), Ok(PUBLIC), "{target}");
    }
    let refused = "example.com:8443 www.example.com:80 notexample.com:80 example.com.other.test:80 \
        cdn.test:8443 acdn.test:8443 a.cdn.test:443 example.com@other.test:80 93.184.215.14:80";
    for target in refused.split(' ') {
        let why = verdict(rules, target, PUBLIC).unwrap_err();
        assert!(why.ends_with("is not in this sandbox's network allow-list"), "{target}: {why}");
    }
}

#[test]
fn no_spelling_of_an_inner_address_passes_for_a_public_one() {
    for (kind, hosts) in [
        ("loopback", "127.0.0.1 127.255.0.9 127.1 0x7f.1 0177.0.0.1 2130706433 127.0.0.1. [::1]"),
        ("loopback", "[::ffff:127.0.0.1] [::ffff:7f00:1] [64:ff9b::7f00:1] [2002:7f00:1::]"),
        ("private", "10.0.0.0 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.255.255"),
        ("private", "[fc00::1] [fd00:ec2::254] [64:ff9b::10.0.0.1] [2002:c0a8:101::1]"),
        ("link-local", "169.254.169.254 0xa9fea9fe 168.63.129.16 [fe80::1] [febf::1]"),
        ("unspecified", "0.0.0.0 0 0.1.2.3 [::] [::ffff:0.0.0.0]"),
        ("multicast", "224.0.0.1 239.255.255.250 [ff02::1]"),
        ("reserved", "255.255.255.255 192.0.0.192 198.18.0.1 [::127.0.0.1] [2001::1] [fec0::1]"),
        ("reserved", "[64:ff9b:1::1] [::ffff:0:7f00:1] [2001:db8::1]"),
    ] {
        for host in hosts.split(' ') {
            let why = verdict("*:* 0.0.0.0/0 [::/0]", &format!("{host}:80"), "").unwrap_err();
            assert!(why.contains(&format!(" is {kind}, ")), "{host}: {why}");
        }
    }
}

#[test]
fn the_neighbours_of_inner_ranges_are_public() {
    let hosts = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
        128.0.0.0 223.255.255.255 [2606:4700::1] [2001:200::1] [64:ff9b::808:808] [2002:808:808::]";
    for host in hosts.split(' ') {
        assert!(verdict("*", &format!("{host}:443"), "").is_ok(), "{host}");
    }
}

#[test]
fn a_name_leads_inward_only_to_an_address_that_is_listed_with_that_port() {
    for (rules, found, tried) in [
        ("db.test", "10.1.2.3", None),
        ("db.test 10.1.0.0/16", "10.1.2.3", Some("10.1.2.3")),
        ("db.test 10.1.0.0/16:5432", "10.1.2.3", None),
        ("db.test 10.1.0.0/16", "10.2.0.0", None),
        ("10.1.0.0/16", "10.1.2.3", None),
        ("db.test [fd00::/8]", "fd00::5", Some("fd00::5")),
        ("*", OWN, None),
        ("* 93.184.0.0/16", OWN, None),
        ("db.test 93.184.215.99", OWN, Some(OWN)),
        ("db.test localhost", "127.0.0.1", None),
        ("db.test", "127.0.0.1 93.184.215.14 ::1", Some(PUBLIC)),
        ("*", "2606::1 2606::2 2606::3 2606::4 1.1.1.1", Some("2606::1 1.1.1.1 2606::3 2606::4")),
    ] {
        assert_eq!(verdict(rules, "db.test:443", found).ok().as_deref(), tried, "{rules}: {found}");
    }
    assert_eq!(verdict("localhost", "localhost:80", "::1 10.0.0.1").as_deref(), Ok("::1"));
    assert!(verdict("*", "localhost:80", "127.0.0.1").is_err());
}

#[test]
fn a_request_names_one_plain_host_and_port() {
    let read =
        |method, uri: &str| destination(&method, &uri.parse().unwrap()).map(|to| to.to_string());
    assert_eq!(read(Method::GET, "http://me:pw@A.test/x?y").unwrap(), "a.test:80");
    assert_eq!(read(Method::GET, "http://[::1]:81").unwrap(), "[::1]:81");
    for uri in
        ["/x", "https://a.test/", "http://a.test:65616/", "http://a..test/", "http://1.2.3.4.5/"]
    {
        assert!(read(Method::GET, uri).is_err(), "{uri}");
    }
    assert!(read(Method::CONNECT, "a.test").is_err());
}

#[test]
fn a_rule_is_shown_in_one_spelling_or_refused_with_its_fault() {
    for rule in ["*", "*:*", "*.a.test:81", "10.0.0.0/8:22", "0.0.0.0/0", "[fd00::/8]", "[::1]:*"] {
        assert_eq!(rule.parse::<Rule>().unwrap().to_string(), rule);
    }
    for (rule, fault) in [
        ("https://a.test", "not a URL"),
        ("a.test/path", "no path"),
        ("10.0.0.1/8", "first address"),
        ("10.0.0.0/33", "first address"),
        ("*a.test", "stands alone"),
        ("10.0.*", "stands alone"),
        ("fd00::1", "brackets"),
        ("a.test:0", "a port is"),
        ("a.test:", "a port is"),
        (".a.test", "neither a name"),
    ] {
        let why = rule.parse::<Rule>().unwrap_err();
        assert!(why.contains(fault), "{rule}: {why}");
    }
}

#[test]
fn loopback_is_the_sandboxes_own_unless_it_is_granted() {
    let bypassed = |rules| Network::from(list(rules)).environment().pop().map(|(_, hosts)| hosts);
    assert_eq!(bypassed(""), None);
    assert_eq!(bypassed("*").unwrap(), "localhost,127.0.0.1,::1");
    assert_eq!(bypassed("127.0.0.0/8:81").unwrap(), "localhost,::1");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_address_is_judged_alike_in_every_wrapping(octets: [u8; 4]) {
        let plain = Ipv4Addr::from(octets);
        let kind = |address: IpAddr| address::special(address).map(|(_, kind)| kind);
        let bits = u128::from(plain.to_bits());
        for wrapped in [0xffff << 32 | bits, 0x64_ff9b << 96 | bits, 0x2002 << 112 | bits << 80] {
            prop_assert_eq!(kind(Ipv6Addr::from_bits(wrapped).into()), kind(plain.into()));
        }
        let is_inner = plain.is_private() || plain.is_loopback() || plain.is_multicast();
        prop_assert!(!is_inner || kind(plain.into()).is_some());
    }
}
