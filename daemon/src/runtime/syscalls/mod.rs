//! The policy in `agent/syscalls.toml`, as the kernel and the engines take it.

mod bpf;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::json;
use syscalls::Sysno;

use self::bpf::{Test, Verdict};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../agent/syscalls.toml")).expect("the policy is tested")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Policy {
    allow: Vec<Rule>,
    restrict: Vec<Restriction>,
    refuse: Vec<Rule>,
    container: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[serde(rename = "why")]
    _why: String,
    calls: Vec<String>,
    #[serde(default)]
    needs_cgroup: bool,
}

#[derive(Deserialize)]
struct Restriction {
    calls: Vec<String>,
    #[serde(flatten)]
    test: Test,
}

fn numbers(calls: &[String]) -> impl Iterator<Item = u32> {
    calls.iter().filter_map(|name| name.parse().ok()).map(|call: Sysno| call.id().cast_unsigned())
}

fn sandbox_verdicts(has_cgroup: bool) -> BTreeMap<u32, Verdict<'static>> {
    let mut verdicts = BTreeMap::new();
    for rule in POLICY.allow.iter().filter(|rule| has_cgroup || !rule.needs_cgroup) {
        verdicts.extend(numbers(&rule.calls).map(|call| (call, Verdict::AllowIf(Vec::new()))));
    }
    for rule in &POLICY.restrict {
        for call in numbers(&rule.calls) {
            if let Verdict::AllowIf(tests) =
                verdicts.entry(call).or_insert(Verdict::AllowIf(vec![]))
            {
                tests.push(&rule.test);
            }
        }
    }
    for rule in &POLICY.refuse {
        verdicts.extend(numbers(&rule.calls).map(|call| (call, Verdict::Fail(libc::EPERM))));
    }
    verdicts
}

/// The filter that each runner installs.
pub(super) fn sandbox_filter(has_cgroup: bool) -> Vec<u8> {
    bpf::compile(&sandbox_verdicts(has_cgroup))
}

/// Whatever a sandbox or the agent may call. The sandbox's own filter tests the arguments.
fn container_calls() -> Vec<String> {
    let plain = POLICY.allow.iter().chain(&POLICY.container).map(|rule| &rule.calls);
    let restricted = POLICY.restrict.iter().map(|rule| &rule.calls);
    let mut calls: Vec<String> = plain.chain(restricted).flatten().cloned().collect();
    calls.sort();
    calls.dedup();
    calls
}

/// The filter around a whole embedded container.
pub(super) fn container_filter() -> Vec<u8> {
    let calls = container_calls();
    bpf::compile(&numbers(&calls).map(|call| (call, Verdict::AllowIf(Vec::new()))).collect())
}

/// The same as an engine's seccomp profile, for a container in which namespaces nest.
pub(super) fn container_profile() -> String {
    let profile = json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": libc::ENOSYS,
        "syscalls": [{ "names": container_calls(), "action": "SCMP_ACT_ALLOW" }],
    });
    profile.to_string()
}

#[cfg(test)]
mod tests {
    use super::bpf::tests::{ALLOWED, evaluate, failing};
    use super::*;

    fn verdict(call: Sysno, arguments: &[u32]) -> u32 {
        evaluate(&sandbox_filter(true), bpf::ARCHITECTURE, call.id().cast_unsigned(), arguments)
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn every_name_is_a_call_and_has_one_kind_of_rule() {
        let rules = POLICY.allow.iter().chain(&POLICY.refuse);
        let mut names: Vec<_> = rules.flat_map(|rule| &rule.calls).collect();
        let restricted: std::collections::BTreeSet<_> =
            POLICY.restrict.iter().flat_map(|rule| &rule.calls).collect();
        names.extend(restricted);
        // The ARM table's name for newfstatat.
        names.retain(|name| *name != "fstatat");
        for name in &names {
            assert!(name.parse::<Sysno>().is_ok(), "{name} is no system call");
            assert_eq!(names.iter().filter(|other| *other == name).count(), 1, "{name}");
        }
    }

    #[test]
    fn the_compiled_filter_agrees_with_the_policy_on_every_number() {
        let (verdicts, filter) = (sandbox_verdicts(true), sandbox_filter(true));
        let x32 = 0x4000_0000;
        for call in (0..1024).chain(x32..x32 + 600).chain([u32::MAX]) {
            let expected = match verdicts.get(&call) {
                Some(Verdict::AllowIf(tests)) if tests.is_empty() => ALLOWED,
                Some(Verdict::AllowIf(_)) => continue,
                Some(Verdict::Fail(errno)) => failing(*errno),
                None => failing(libc::ENOSYS),
            };
            assert_eq!(evaluate(&filter, bpf::ARCHITECTURE, call, &[]), expected, "call {call}");
        }
        assert_eq!(evaluate(&filter, 0x4000_0003, 3, &[]), failing(libc::ENOSYS), "a foreign ABI");
    }

    #[test]
    fn every_test_of_a_restricted_call_must_pass() {
        let refused = failing(libc::EPERM);
        let cloexec = libc::SOCK_CLOEXEC.cast_unsigned();
        assert_eq!(verdict(Sysno::socket, &[2, 1 | cloexec, 6]), ALLOWED);
        assert_eq!(verdict(Sysno::socket, &[10, 2, 0]), ALLOWED);
        for arguments in [[17, 2, 0], [2, 3 | cloexec, 6], [2, 1, 132]] {
            assert_eq!(verdict(Sysno::socket, &arguments), refused, "{arguments:?}");
        }
        assert_eq!(verdict(Sysno::clone, &[0x003d_0f00]), ALLOWED);
        assert_eq!(verdict(Sysno::clone, &[0x1000_0011]), refused);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5401]), ALLOWED);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5412]), refused);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5423]), refused);
    }
}
