//! A profile's allow-list, and its verdict on a destination. Nothing here touches the network.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use super::address::{self, Block};

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
const LONGEST_NAME: usize = 253;

/// What a profile's sandboxes may reach. The default allows nothing, and has no proxy.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct AllowList {
    /// Whose list this is, for the log.
    pub owner: Arc<str>,
    rules: Arc<[Rule]>,
}

/// `HOSTS`, `HOSTS:PORT` or `HOSTS:*`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Rule {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Hosts {
    Any,
    Name(String),
    /// The names with this ending, which starts with a dot.
    Below(String),
    Addresses(Block),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Ports {
    Web,
    One(u16),
    Any,
}

/// A host in the one spelling that is both checked and connected to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl AllowList {
    pub fn new(owner: &str, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { owner: owner.into(), rules: rules.into_iter().collect() }
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Whether a destination may be looked up at all. A lookup alone would carry its name out.
    pub fn admit(&self, to: &Destination) -> Result<(), String> {
        if self.on_port(to.port).any(|hosts| hosts.include(&to.host)) {
            return Ok(());
        }
        Err(format!("{to} is not in this sandbox's network allow-list"))
    }

    /// Whether an admitted destination may be reached at `address`, which may be the host's own.
    pub fn admit_address(
        &self,
        to: &Destination,
        address: IpAddr,
        is_own: bool,
    ) -> Result<(), String> {
        let own = is_own.then(|| (address.into(), "this host's own"));
        let Some((special, kind)) = address::special(address).or(own) else { return Ok(()) };
        // A range as wide as 0.0.0.0/0 was not written with the host's own networks in mind.
        let lists_it = |hosts: &Hosts| match hosts {
            Hosts::Addresses(block) => block.contains(address.into()) && special.contains(*block),
            Hosts::Name(name) => {
                name == "localhost" && hosts.include(&to.host) && address.is_loopback()
            }
            _ => false,
        };
        if self.on_port(to.port).any(lists_it) {
            return Ok(());
        }
        Err(format!("the address of {to} is {kind}, and the network allow-list does not list it"))
    }

    /// Whether a rule other than `*` covers `host`, on any port.
    pub fn names(&self, host: &str) -> bool {
        let named =
            |host| self.rules.iter().any(|it| it.hosts != Hosts::Any && it.hosts.include(&host));
        host.parse().is_ok_and(named)
    }

    fn on_port(&self, port: u16) -> impl Iterator<Item = &Hosts> {
        let has_port = move |rule: &&Rule| match rule.ports {
            Ports::Web => [HTTP_PORT, HTTPS_PORT].contains(&port),
            Ports::One(only) => only == port,
            Ports::Any => true,
        };
        self.rules.iter().filter(has_port).map(|rule| &rule.hosts)
    }
}

impl Rule {
    /// Whether it names its hosts, as `*` and a range do not.
    pub fn is_specific(&self) -> bool {
        match &self.hosts {
            Hosts::Any => false,
            Hosts::Name(_) | Hosts::Below(_) => true,
            Hosts::Addresses(block) => block.is_one_address(),
        }
    }

    /// Whether a TLS connection `to` there is to one of its hosts. With no port, any but HTTP's is.
    pub fn covers_tls(&self, to: &Destination) -> bool {
        let has_port = match self.ports {
            Ports::One(only) => only == to.port,
            Ports::Web | Ports::Any => to.port != HTTP_PORT,
        };
        has_port && self.covers(&to.host)
    }

    pub fn covers(&self, host: &Host) -> bool {
        self.hosts.include(host)
    }

    /// The same, but that with no port it allows only HTTPS's.
    #[must_use]
    pub fn for_tls(&self) -> Self {
        let ports = if self.ports == Ports::Web { Ports::One(HTTPS_PORT) } else { self.ports };
        Self { hosts: self.hosts.clone(), ports }
    }
}

impl Hosts {
    fn include(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Any, _) => true,
            (Self::Name(listed), Host::Name(name)) => listed == name,
            (Self::Below(ending), Host::Name(name)) => name.ends_with(ending),
            (Self::Addresses(block), Host::Address(address)) => block.contains((*address).into()),
            _ => false,
        }
    }
}

impl FromStr for Host {
    type Err = String;

    /// As browsers read one, so `0x7f.1` and `2130706433` are the address that they stand for.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
        };
        let host = match text.parse().map(url::Host::Ipv6).or_else(|_| url::Host::parse(text)) {
            Ok(url::Host::Ipv4(address)) => Some(Self::Address(address.into())),
            Ok(url::Host::Ipv6(address)) => Some(Self::Address(address.to_canonical())),
            Ok(url::Host::Domain(name)) => Some(name.strip_suffix('.').unwrap_or(&name))
                .filter(|name| name.len() <= LONGEST_NAME && name.split('.').all(is_label))
                .map(|name| Self::Name(name.into())),
            Err(_) => None,
        };
        host.ok_or_else(|| "the host is neither a name nor an address".into())
    }
}

impl FromStr for Hosts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "*" {
            Ok(Self::Any)
        } else if let Some(parent) = text.strip_prefix("*.") {
            match parent.parse()? {
                Host::Name(name) => Ok(Self::Below(format!(".{name}"))),
                Host::Address(_) => Err("write a range of addresses as in 10.1.0.0/16".into()),
            }
        } else if text.contains('*') {
            Err("`*` stands alone or for a name's first parts, as in *.example.com".into())
        } else if let Some((first, prefix)) = text.split_once('/') {
            let block = || Block::new(first.parse().ok()?, prefix.parse().ok()?);
            block().map(Self::Addresses).ok_or_else(|| {
                "a rule has no path, and a range starts at its first address, as in 10.1.0.0/16"
                    .into()
            })
        } else {
            Ok(match text.parse()? {
                Host::Name(name) => Self::Name(name),
                Host::Address(address) => Self::Addresses(address.into()),
            })
        }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("write a host and perhaps a port, not a URL".into());
        }
        let (hosts, ports) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some(parts) => parts,
            None if text.matches(':').count() > 1 => {
                return Err("put an IPv6 address in brackets, as in [fd00::1]:443".into());
            }
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let ports = match (ports, ports.strip_prefix(':').map(str::parse)) {
            ("", _) => Ports::Web,
            (":*", _) => Ports::Any,
            (_, Some(Ok(port @ 1..))) => Ports::One(port),
            _ => return Err("a port is a number from 1 to 65535, or `*`".into()),
        };
        Ok(Self { hosts: hosts.parse()?, ports })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => write!(formatter, "*"),
            Hosts::Name(name) => write!(formatter, "{name}"),
            Hosts::Below(ending) => write!(formatter, "*{ending}"),
            Hosts::Addresses(block) if block.is_ipv6() => write!(formatter, "[{block}]"),
            Hosts::Addresses(block) => write!(formatter, "{block}"),
        }?;
        match self.ports {
            Ports::Web => Ok(()),
            Ports::One(port) => write!(formatter, ":{port}"),
            Ports::Any => write!(formatter, ":*"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => std::net::SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}
