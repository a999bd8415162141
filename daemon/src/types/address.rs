//! Which addresses are the public internet's.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A range of addresses. IPv4 ones are held in their IPv6-mapped form.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    first: u128,
    prefix: u32,
}

const fn v4(octets: [u8; 4], prefix: u32) -> Block {
    let first = Ipv4Addr::from_octets(octets).to_ipv6_mapped().to_bits();
    Block { first, prefix: 96 + prefix }
}

const fn v6(first: u16, second: u16, prefix: u32) -> Block {
    Block { first: Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0).to_bits(), prefix }
}

const IPV4: Block = v4([0; 4], 0);
const GLOBAL_IPV6: Block = v6(0x2000, 0, 3);
const NAT64: Block = v6(0x64, 0xff9b, 96);
const SIX_TO_FOUR: Block = v6(0x2002, 0, 16);

const SPECIAL: [(Block, &str); 24] = [
    (v4([0, 0, 0, 0], 8), "unspecified"),
    (v4([10, 0, 0, 0], 8), "private"),
    (v4([100, 64, 0, 0], 10), "private"),
    (v4([127, 0, 0, 0], 8), "loopback"),
    // Azure serves each machine's secrets at this one.
    (v4([168, 63, 129, 16], 32), "link-local"),
    (v4([169, 254, 0, 0], 16), "link-local"),
    (v4([172, 16, 0, 0], 12), "private"),
    (v4([192, 0, 0, 0], 24), "reserved"),
    (v4([192, 0, 2, 0], 24), "reserved"),
    (v4([192, 88, 99, 0], 24), "reserved"),
    (v4([192, 168, 0, 0], 16), "private"),
    (v4([198, 18, 0, 0], 15), "reserved"),
    (v4([198, 51, 100, 0], 24), "reserved"),
    (v4([203, 0, 113, 0], 24), "reserved"),
    (v4([224, 0, 0, 0], 4), "multicast"),
    (v4([240, 0, 0, 0], 4), "reserved"),
    (Block { first: 0, prefix: 128 }, "unspecified"),
    (Block { first: 1, prefix: 128 }, "loopback"),
    // Teredo's tunnels are among these.
    (v6(0x2001, 0, 23), "reserved"),
    (v6(0x2001, 0xdb8, 32), "reserved"),
    (v6(0x3fff, 0, 20), "reserved"),
    (v6(0xfc00, 0, 7), "private"),
    (v6(0xfe80, 0, 10), "link-local"),
    (v6(0xff00, 0, 8), "multicast"),
];

impl Block {
    pub(crate) fn is_one_address(self) -> bool {
        self.prefix == 128
    }

    /// The range of `prefix` bits at `first`, which must be where it starts.
    pub(crate) fn new(first: IpAddr, prefix: u32) -> Option<Self> {
        let prefix = if first.is_ipv4() { prefix.checked_add(96)? } else { prefix };
        let block = Self { prefix, ..first.into() };
        (prefix <= 128 && block.first.unbounded_shl(prefix) == 0).then_some(block)
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        let differing = (self.first ^ other.first).unbounded_shr(128 - self.prefix);
        self.prefix <= other.prefix && differing == 0
    }

    pub(crate) fn is_ipv6(self) -> bool {
        !IPV4.contains(self)
    }
}

impl From<IpAddr> for Block {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => v4(address.octets(), 32),
            IpAddr::V6(address) => Self { first: address.to_bits(), prefix: 128 },
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = Ipv6Addr::from_bits(self.first).to_canonical();
        match self.prefix {
            128 => write!(formatter, "{first}"),
            prefix if self.is_ipv6() => write!(formatter, "{first}/{prefix}"),
            prefix => write!(formatter, "{first}/{}", prefix - 96),
        }
    }
}

/// Where `address` is not public: the block that it lies in, and a word for that.
pub(crate) fn special(address: IpAddr) -> Option<(Block, &'static str)> {
    let only = Block::from(address);
    if let Some(carried) = carried_ipv4(only) {
        return special(carried.into()).map(|(_, word)| (only, word));
    }
    let is_unassigned = only.is_ipv6() && !GLOBAL_IPV6.contains(only);
    let listed = SPECIAL.into_iter().find(|(block, _)| block.contains(only));
    listed.or(is_unassigned.then_some((only, "reserved")))
}

/// The address that a translating gateway would deliver to.
fn carried_ipv4(only: Block) -> Option<Ipv4Addr> {
    let [_, _, six_to_four @ .., _, _, _, _, _, _, _, _, _, _] = only.first.to_be_bytes();
    if NAT64.contains(only) {
        only.first.to_be_bytes().last_chunk().copied().map(Ipv4Addr::from_octets)
    } else {
        SIX_TO_FOUR.contains(only).then_some(six_to_four.into())
    }
}
