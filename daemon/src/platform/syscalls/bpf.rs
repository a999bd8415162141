//! Compiles verdicts into a seccomp program: a binary search over ranges of call numbers.
//!
//! The kernel runs a new filter once for every call number, to cache its answers. For the linear
//! programs that seccomp libraries make, that takes a millisecond of each sandbox's life.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::abi::{
    self, BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
};

/// The `AUDIT_ARCH_` value of the one ABI that is allowed.
#[cfg(target_arch = "x86_64")]
pub(super) const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub(super) const ARCHITECTURE: u32 = 0xc000_00b7;

// Offsets in `struct seccomp_data`. Both architectures keep an argument's low half first.
const NUMBER: u32 = 0;
const ABI: u32 = 4;
const ARGUMENTS: u32 = 16;

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const AND: u32 = BPF_ALU | BPF_AND;
const JUMP: u32 = BPF_JMP | BPF_JA;
const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ;
const IF_AT_LEAST: u32 = BPF_JMP | BPF_JGE;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Verdict<'a> {
    Allow(Conditions<'a>),
    Fail(i32),
    /// The agent is told, and answers `EPERM`.
    Alarm,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Conditions<'a> {
    /// A call that fails any of these gets `EPERM`.
    pub(super) required: Vec<&'a Test>,
    /// The same, with an alarm.
    pub(super) alarmed: Vec<&'a Test>,
    /// A call that passes all of one group succeeds without being made.
    pub(super) ignored: Vec<&'a [Test]>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Test {
    argument: u32,
    #[serde(default)]
    high_half: bool,
    mask: Option<u32>,
    /// For a required test, in place of `EPERM`.
    errno: Option<i32>,
    #[serde(flatten)]
    values: Values,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Values {
    OneOf(Vec<u32>),
    NoneOf(Vec<u32>),
}

/// A `struct sock_filter`.
type Instruction = [u8; 8];

/// A jump skips `if_true` or `if_false` instructions.
fn instruction(code: u32, value: u32, if_true: usize, if_false: usize) -> Instruction {
    let short = |skip| u8::try_from(skip).expect("conditional jumps are short");
    let mut bytes = [0, 0, short(if_true), short(if_false), 0, 0, 0, 0];
    bytes[..2].copy_from_slice(&u16::try_from(code).expect("opcodes are short").to_ne_bytes());
    bytes[4..].copy_from_slice(&value.to_ne_bytes());
    bytes
}

fn statement(code: u32, value: u32) -> Instruction {
    instruction(code, value, 0, 0)
}

fn fail(errno: i32) -> Instruction {
    statement(BPF_RET, abi::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

/// The program for `verdicts` by call number. Any other call fails with `ENOSYS`.
pub(super) fn compile(verdicts: &BTreeMap<u32, Verdict>) -> Vec<u8> {
    let unknown = Verdict::Fail(abi::ENOSYS);
    let past_last = verdicts.last_key_value().map_or(0, |(call, _)| call + 1);
    let mut ranges: Vec<_> =
        (0..=past_last).map(|call| (call, verdicts.get(&call).unwrap_or(&unknown))).collect();
    ranges.dedup_by_key(|(_, verdict)| *verdict);

    let mut program = vec![
        statement(LOAD, ABI),
        instruction(IF_EQUAL, ARCHITECTURE, 1, 0),
        fail(abi::ENOSYS),
        statement(LOAD, NUMBER),
    ];
    program.extend(search(&ranges));
    program.into_flattened()
}

/// Finds the range that holds the call, given where each range starts.
fn search(ranges: &[(u32, &Verdict)]) -> Vec<Instruction> {
    if let [(_, verdict)] = ranges {
        return decide(verdict);
    }
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let (pivot, below) = (upper[0].0, search(lower));
    let mut program = if below.len() <= u8::MAX.into() {
        vec![instruction(IF_AT_LEAST, pivot, below.len(), 0)]
    } else {
        let far = u32::try_from(below.len()).expect("programs are short");
        vec![instruction(IF_AT_LEAST, pivot, 0, 1), statement(JUMP, far)]
    };
    program.extend(below);
    program.extend(search(upper));
    program
}

fn decide(verdict: &Verdict) -> Vec<Instruction> {
    let alarm = statement(BPF_RET, abi::SECCOMP_RET_USER_NOTIF);
    match verdict {
        Verdict::Alarm => vec![alarm],
        Verdict::Fail(errno) => vec![fail(*errno)],
        Verdict::Allow(Conditions { required, alarmed, ignored }) => {
            let allow = statement(BPF_RET, abi::SECCOMP_RET_ALLOW);
            let refusal = |test: &Test| fail(test.errno.unwrap_or(abi::EPERM));
            let checks = required.iter().flat_map(|test| check(test, refusal(test)));
            let checks = alarmed.iter().flat_map(|test| check(test, alarm)).chain(checks);
            checks.chain(ignored.iter().flat_map(|group| ignore(group))).chain([allow]).collect()
        }
    }
}

fn ignore(group: &[Test]) -> Vec<Instruction> {
    group.iter().rfold(vec![fail(0)], |rest, test| {
        let skip = statement(JUMP, u32::try_from(rest.len()).expect("programs are short"));
        [check(test, skip), rest].concat()
    })
}

/// Ends in `otherwise`, which a call that passes `test` jumps over.
fn check(test: &Test, otherwise: Instruction) -> Vec<Instruction> {
    let mut program =
        vec![statement(LOAD, ARGUMENTS + 8 * test.argument + 4 * u32::from(test.high_half))];
    program.extend(test.mask.map(|mask| statement(AND, mask)));
    let (Values::OneOf(values) | Values::NoneOf(values)) = &test.values;
    for (&value, remaining) in values.iter().zip((0..values.len()).rev()) {
        program.push(match test.values {
            Values::OneOf(_) => instruction(IF_EQUAL, value, remaining + 1, 0),
            Values::NoneOf(_) => instruction(IF_EQUAL, value, remaining, (remaining == 0).into()),
        });
    }
    program.push(otherwise);
    program
}

#[cfg(test)]
#[cfg(target_os = "linux")]
pub(super) mod tests {
    use super::*;

    pub(crate) const ALLOWED: u32 = libc::SECCOMP_RET_ALLOW;
    pub(crate) const ALARM: u32 = libc::SECCOMP_RET_USER_NOTIF;

    pub(crate) fn failing(errno: i32) -> u32 {
        libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
    }

    /// Runs `program` as the kernel would.
    pub(crate) fn evaluate(program: &[u8], abi: u32, call: u32, arguments: &[u64]) -> u32 {
        let mut rest = program.as_chunks::<8>().0;
        let mut register = 0;
        loop {
            let [a, b, if_true, if_false, value @ ..] = rest[0];
            let value = u32::from_ne_bytes(value);
            let branch = |holds| usize::from(if holds { if_true } else { if_false });
            let mut skip = 0;
            match (u16::from_ne_bytes([a, b]).into(), value) {
                (LOAD, NUMBER) => register = call,
                (LOAD, ABI) => register = abi,
                (LOAD, offset) => {
                    let argument = arguments[(offset - ARGUMENTS) as usize / 8];
                    register = u32::try_from(argument >> (offset % 8 * 8) & 0xffff_ffff).unwrap();
                }
                (AND, mask) => register &= mask,
                (JUMP, far) => skip = far as usize,
                (IF_EQUAL, _) => skip = branch(register == value),
                (IF_AT_LEAST, _) => skip = branch(register >= value),
                (BPF_RET, verdict) => return verdict,
                (code, _) => panic!("unknown instruction {code:#x}"),
            }
            rest = &rest[1 + skip..];
        }
    }

    #[test]
    fn a_program_too_long_for_short_jumps_is_still_right() {
        let verdicts =
            (0..900).step_by(2).map(|call| (call, Verdict::Allow(Conditions::default())));
        let program = compile(&verdicts.collect());
        for call in 0..1000 {
            let expected =
                if call < 900 && call % 2 == 0 { ALLOWED } else { failing(libc::ENOSYS) };
            assert_eq!(evaluate(&program, ARCHITECTURE, call, &[]), expected, "call {call}");
        }
    }
}
