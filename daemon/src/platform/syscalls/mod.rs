//! The policy in `agent/src/confine/syscalls.toml`, as the kernel and the engines take it.

mod abi;
mod bpf;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::json;
use syscalls::Sysno;

use self::bpf::{Conditions, Test, Verdict};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../agent/src/confine/syscalls.toml"))
        .expect("the policy is tested")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Policy {
    allow: Vec<Rule>,
    restrict: Vec<Restriction>,
    ignore: Vec<Exemption>,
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
    #[serde(default)]
    needs_cpu_controller: bool,
    #[serde(default)]
    alarm: bool,
}

#[derive(Deserialize)]
struct Restriction {
    calls: Vec<String>,
    #[serde(default)]
    only_with_writable_grants: bool,
    #[serde(default)]
    alarm: bool,
    #[serde(flatten)]
    test: Test,
}

#[derive(Deserialize)]
struct Exemption {
    calls: Vec<String>,
    when: Vec<Test>,
}

fn numbers(calls: &[String]) -> impl Iterator<Item = u32> {
    calls.iter().filter_map(|name| name.parse().ok()).map(|call: Sysno| call.id().cast_unsigned())
}

pub(crate) fn name(number: u32) -> Option<&'static str> {
    Sysno::new(number as usize).map(|call| call.name())
}

/// What a container has that changes the policy.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Surroundings {
    pub(crate) has_cgroup: bool,
    pub(crate) has_cpu_controller: bool,
    pub(crate) has_writable_grants: bool,
}

fn sandbox_verdicts(surroundings: Surroundings) -> BTreeMap<u32, Verdict<'static>> {
    let mut allowed: BTreeMap<u32, Conditions> = BTreeMap::new();
    let applies = |rule: &&Rule| {
        (surroundings.has_cgroup || !rule.needs_cgroup)
            && (surroundings.has_cpu_controller || !rule.needs_cpu_controller)
    };
    for rule in POLICY.allow.iter().filter(applies) {
        allowed.extend(numbers(&rule.calls).map(|call| (call, Conditions::default())));
    }
    for rule in &POLICY.restrict {
        if surroundings.has_writable_grants || !rule.only_with_writable_grants {
            for call in numbers(&rule.calls) {
                let Conditions { required, alarmed, .. } = allowed.entry(call).or_default();
                if rule.alarm { alarmed } else { required }.push(&rule.test);
            }
        }
    }
    for rule in &POLICY.ignore {
        numbers(&rule.calls)
            .for_each(|call| allowed.entry(call).or_default().ignored.push(&rule.when));
    }
    let refused = POLICY.refuse.iter().flat_map(|rule| {
        let verdict = if rule.alarm { Verdict::Alarm } else { Verdict::Fail(abi::EPERM) };
        numbers(&rule.calls).map(move |call| (call, verdict.clone()))
    });
    let allowed = allowed.into_iter().map(|(call, conditions)| (call, Verdict::Allow(conditions)));
    allowed.chain(refused).collect()
}

/// The filter that each runner installs.
pub(crate) fn sandbox_filter(surroundings: Surroundings) -> Vec<u8> {
    bpf::compile(&sandbox_verdicts(surroundings))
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
pub(crate) fn container_filter() -> Vec<u8> {
    let calls = container_calls();
    bpf::compile(
        &numbers(&calls).map(|call| (call, Verdict::Allow(Conditions::default()))).collect(),
    )
}

/// The same as an engine's seccomp profile, for a container in which namespaces nest.
pub(crate) fn container_profile() -> String {
    let profile = json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": abi::ENOSYS,
        "syscalls": [
            { "names": container_calls(), "action": "SCMP_ACT_ALLOW" },
            // Docker 20.10 ignores the default above, and on any other error glibc makes no thread.
            { "names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": abi::ENOSYS },
        ],
    });
    profile.to_string()
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use super::bpf::tests::{ALARM, ALLOWED, evaluate, failing};
    use super::*;

    const GRANTED: Surroundings =
        Surroundings { has_cgroup: true, has_cpu_controller: true, has_writable_grants: true };

    fn verdict(call: Sysno, arguments: &[u64]) -> u32 {
        evaluate(&sandbox_filter(GRANTED), bpf::ARCHITECTURE, call.id().cast_unsigned(), arguments)
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn every_name_is_a_call_and_has_one_kind_of_rule() {
        let rules = POLICY.allow.iter().chain(&POLICY.refuse);
        let mut names: Vec<_> = rules.flat_map(|rule| &rule.calls).collect();
        let restricted: std::collections::BTreeSet<_> = POLICY
            .restrict
            .iter()
            .filter(|rule| !rule.only_with_writable_grants)
            .flat_map(|rule| &rule.calls)
            .collect();
        names.extend(restricted);
        // The ARM table's name for newfstatat.
        names.retain(|name| *name != "fstatat");
        for name in &names {
            assert!(name.parse::<Sysno>().is_ok(), "{name} is no system call");
            assert_eq!(names.iter().filter(|other| *other == name).count(), 1, "{name}");
        }
    }

    /// A name that the architecture lacks is skipped, so a call that has another name there would
    /// silently be refused.
    #[test]
    fn the_calls_that_python_cannot_start_without_are_allowed_on_this_architecture() {
        for call in [
            libc::SYS_newfstatat,
            libc::SYS_fstat,
            libc::SYS_openat,
            libc::SYS_readlinkat,
            libc::SYS_getdents64,
            libc::SYS_mmap,
            libc::SYS_ppoll,
            libc::SYS_pselect6,
            libc::SYS_epoll_pwait,
            libc::SYS_dup3,
            libc::SYS_renameat2,
            libc::SYS_execve,
            libc::SYS_wait4,
        ] {
            let (filter, call) = (sandbox_filter(GRANTED), u32::try_from(call).unwrap());
            assert_eq!(evaluate(&filter, bpf::ARCHITECTURE, call, &[0; 4]), ALLOWED, "call {call}");
        }
    }

    #[test]
    fn the_profile_that_is_shipped_for_the_server_image_is_the_policys() {
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        let (shipped, due) = (include_str!("../../../../deploy/seccomp.json"), container_profile());
        assert!(parse(shipped) == parse(&due), "deploy/seccomp.json should be:\n{:#}", parse(&due));
    }

    #[test]
    fn the_compiled_filter_agrees_with_the_policy_on_every_number() {
        let (verdicts, filter) = (sandbox_verdicts(GRANTED), sandbox_filter(GRANTED));
        let x32 = 0x4000_0000;
        for call in (0..1024).chain(x32..x32 + 600).chain([u32::MAX]) {
            let expected = match verdicts.get(&call) {
                Some(Verdict::Allow(conditions)) if *conditions == Conditions::default() => ALLOWED,
                Some(Verdict::Allow(_)) => continue,
                Some(Verdict::Fail(errno)) => failing(*errno),
                Some(Verdict::Alarm) => ALARM,
                None => failing(libc::ENOSYS),
            };
            assert_eq!(evaluate(&filter, bpf::ARCHITECTURE, call, &[]), expected, "call {call}");
        }
        assert_eq!(evaluate(&filter, 0x4000_0003, 3, &[]), failing(libc::ENOSYS), "a foreign ABI");
    }

    #[test]
    fn every_test_of_a_restricted_call_must_pass() {
        let refused = failing(libc::EPERM);
        let cloexec = u64::from(libc::SOCK_CLOEXEC.cast_unsigned());
        assert_eq!(verdict(Sysno::socket, &[2, 1 | cloexec, 6]), ALLOWED);
        assert_eq!(verdict(Sysno::socket, &[10, 2, 0]), ALLOWED);
        for arguments in [[17, 2, 0], [2, 3 | cloexec, 6]] {
            assert_eq!(verdict(Sysno::socket, &arguments), refused, "{arguments:?}");
        }
        assert_eq!(verdict(Sysno::socket, &[2, 1, 132]), failing(libc::EPROTONOSUPPORT));
        assert_eq!(verdict(Sysno::clone, &[0x003d_0f00]), ALLOWED);
        assert_eq!(verdict(Sysno::clone, &[0x1000_0011]), ALARM);
        assert_eq!(verdict(Sysno::clone, &[0x8011]), refused);
        assert_eq!(verdict(Sysno::seccomp, &[1, 1]), ALLOWED);
        assert_eq!(verdict(Sysno::seccomp, &[1, 9]), refused);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5401]), ALLOWED);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5412]), ALARM);
        assert_eq!(verdict(Sysno::ioctl, &[0, 0x5423]), ALARM);
        assert_eq!(verdict(Sysno::openat, &[0, 0, 0o100, 0o755]), ALLOWED);
        assert_eq!(verdict(Sysno::openat, &[0, 0, 0o100, 0o4755]), refused);
    }

    #[test]
    fn openat2_is_for_the_oci_runtime_and_not_for_sandboxes() {
        assert!(container_profile().contains("\"openat2\""));
        assert_eq!(verdict(Sysno::openat2, &[]), failing(libc::ENOSYS));
    }

    #[test]
    fn no_timer_can_be_made_where_the_agent_limits_the_processors() {
        let filter = sandbox_filter(Surroundings { has_cpu_controller: false, ..GRANTED });
        let [timer, memory] = [Sysno::timer_create, Sysno::memfd_create]
            .map(|call| evaluate(&filter, bpf::ARCHITECTURE, call.id().cast_unsigned(), &[]));
        assert_eq!((timer, memory), (failing(libc::ENOSYS), ALLOWED));
        assert_eq!(verdict(Sysno::timer_create, &[]), ALLOWED);
    }

    /// An error from any filter outranks a notification.
    #[test]
    fn no_alarm_is_muffled_by_the_containers_filter() {
        let mut alarmed =
            POLICY.refuse.iter().filter(|rule| rule.alarm).flat_map(|rule| &rule.calls);
        assert_eq!(alarmed.find(|call| !container_calls().contains(call)), None);
    }

    #[test]
    fn a_call_is_ignored_only_where_its_whole_group_of_tests_passes() {
        for ignored in [[0, 4, 8], [0, 4, 1 << 32]] {
            assert_eq!(verdict(Sysno::prlimit64, &ignored), failing(0));
        }
        for made in [[0, 4, 0], [0, 7, 8]] {
            assert_eq!(verdict(Sysno::prlimit64, &made), ALLOWED);
        }
        assert_eq!(verdict(Sysno::setsockopt, &[3, 1, 13]), failing(0));
        assert_eq!(verdict(Sysno::setsockopt, &[3, 6, 13]), ALLOWED);
    }
}
