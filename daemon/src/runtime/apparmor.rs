//! emberd's AppArmor profiles, and what to tell a user whose host refuses namespaces.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, fs};

/// The profile under which an engine's container may nest namespaces.
pub const CONTAINER_PROFILE: &str = "emberd-container";
/// The profile under which the daemon and its children may make user namespaces.
const HOST_PROFILE: &str = "emberd";

/// Where the system keeps the profiles that it loads at boot.
pub const POLICY_DIR: &str = "/etc/apparmor.d";

const CONTAINER_SOURCE: &str = include_str!("../../../deploy/apparmor/emberd-container");
const HOST_SOURCE: &str = include_str!("../../../deploy/apparmor/emberd");
/// The path that [`HOST_SOURCE`] attaches to.
const PACKAGED_BINARY: &str = "/usr/bin/emberd";
/// Ends each line of [`CONTAINER_SOURCE`] that older parsers reject.
const VERSION_4_MARK: &str = "# AppArmor 4";

const SERVER_IMAGE_HINT: &str = "start this container with these flags:\n  \
    --security-opt seccomp=deploy/seccomp.json --security-opt apparmor=emberd-container \
    --security-opt systempaths=unconfined\n\
    That file is also /opt/emberd/seccomp.json in the image. A host with AppArmor needs the \
    profile that `emberd apparmor install` loads.";

/// A profile's source, and its file's name in [`POLICY_DIR`].
#[derive(Debug)]
pub struct Profile {
    pub name: &'static str,
    pub text: String,
}

pub fn is_enabled() -> bool {
    fs::read_to_string("/sys/module/apparmor/parameters/enabled").is_ok_and(|it| it.trim() == "Y")
}

/// The profiles for the emberd at `binary`, in the dialect of the AppArmor that owns `policy_dir`.
pub fn profiles(policy_dir: &Path, binary: &Path) -> Vec<Profile> {
    if policy_dir.join("abi/4.0").exists() {
        let host = HOST_SOURCE.replace(PACKAGED_BINARY, &literal_pattern(binary));
        return vec![
            Profile { name: CONTAINER_PROFILE, text: CONTAINER_SOURCE.to_owned() },
            Profile { name: HOST_PROFILE, text: host },
        ];
    }
    // Older versions do not restrict user namespaces, so the binary needs no profile.
    let lines = CONTAINER_SOURCE.split_inclusive('\n');
    let text = lines.filter(|line| !line.trim_end().ends_with(VERSION_4_MARK)).collect();
    vec![Profile { name: CONTAINER_PROFILE, text }]
}

/// A pattern that matches `path` alone: no byte of it can act as a quote, a glob or a variable.
fn literal_pattern(path: &Path) -> String {
    let escape = |&byte: &u8| {
        if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("\\x{byte:02x}")
        }
    };
    path.as_os_str().as_bytes().iter().map(escape).collect()
}

/// The one command that installs and loads the profiles.
pub fn install_command() -> String {
    // sudo has a PATH of its own, which seldom holds this binary.
    install_command_for(&env::current_exe().unwrap_or_else(|_| "emberd".into()))
}

fn install_command_for(binary: &Path) -> String {
    let path = binary.to_string_lossy();
    let quoted = shlex::try_quote(&path).expect("a path holds no NUL");
    format!("sudo {quoted} apparmor install")
}

/// The fix for this host, once making namespaces has failed.
pub fn namespace_hint() -> String {
    let hint = namespace_hint_from(Path::new("/proc"));
    // The server image says so of itself.
    if env::var_os("container").is_some_and(|name| name == "emberd") {
        return format!("{SERVER_IMAGE_HINT}\nIf it has them all: {hint}");
    }
    hint
}

fn namespace_hint_from(proc: &Path) -> String {
    // A file that is missing belongs to a restriction that this kernel does not have.
    let read = |name: &str| fs::read_to_string(proc.join(name)).unwrap_or_default();
    let sysctl_is = |name: &str, value: &str| read(&format!("sys/{name}")).trim() == value;

    if sysctl_is("user/max_user_namespaces", "0") {
        sysctl_hint("user.max_user_namespaces=15000")
    } else if sysctl_is("kernel/unprivileged_userns_clone", "0") {
        sysctl_hint("kernel.unprivileged_userns_clone=1")
    } else if sysctl_is("kernel/apparmor_restrict_unprivileged_userns", "1")
        // With the profile in force, or inside a container, installing it would change nothing.
        && read("self/attr/current").trim() == "unconfined"
    {
        format!(
            "AppArmor restricts user namespaces here; allow emberd's with: {}",
            install_command()
        )
    } else if read("self/status").lines().any(|line| line == "Seccomp:\t2") {
        "emberd runs under a seccomp filter, as in a container or a restricted service; its \
         profile must allow unshare, clone, setns, mount, umount2 and pivot_root"
            .to_owned()
    } else {
        "check that the kernel has user namespaces, that user.max_user_namespaces is not used \
         up, and that emberd is not in a chroot or confined by a security module"
            .to_owned()
    }
}

fn sysctl_hint(setting: &str) -> String {
    format!("user namespaces are switched off here; switch them on with: sudo sysctl -w {setting}")
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use tempfile::TempDir;

    use super::*;

    const RESTRICTED: (&str, &str) = ("sys/kernel/apparmor_restrict_unprivileged_userns", "1\n");
    const UNCONFINED: (&str, &str) = ("self/attr/current", "unconfined\n");
    const FILTERED: (&str, &str) = ("self/status", "Name:\temberd\nSeccomp:\t2\n");

    fn folder_with(files: &[(&str, &str)]) -> TempDir {
        let folder = TempDir::new().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        folder
    }

    fn hint(files: &[(&str, &str)]) -> String {
        namespace_hint_from(folder_with(files).path())
    }

    fn has_rule(profile: &Profile, rule: &str) -> bool {
        profile.text.lines().any(|line| line.trim_start().starts_with(rule))
    }

    #[test]
    fn a_host_that_restricts_namespaces_gets_the_install_command() {
        let allowed = ("sys/kernel/unprivileged_userns_clone", "1\n");
        assert!(hint(&[RESTRICTED, UNCONFINED, allowed]).ends_with(&install_command()));
    }

    #[test]
    fn a_sysctl_that_is_off_is_named_before_apparmor() {
        for (file, setting) in [
            ("sys/user/max_user_namespaces", "user.max_user_namespaces=15000"),
            ("sys/kernel/unprivileged_userns_clone", "kernel.unprivileged_userns_clone=1"),
        ] {
            assert!(hint(&[RESTRICTED, UNCONFINED, (file, "0\n")]).ends_with(setting));
        }
    }

    #[test]
    fn in_a_container_the_seccomp_profile_is_blamed() {
        let confined = ("self/attr/current", "docker-default (enforce)\n");
        assert!(hint(&[RESTRICTED, confined, FILTERED]).contains("seccomp"));
    }

    #[test]
    fn a_restriction_that_is_absent_or_lifted_is_not_blamed() {
        let unfiltered = ("self/status", "Seccomp:\t0\n");
        let installed = ("self/attr/current", "emberd (unconfined)\n");
        for files in [&[][..], &[UNCONFINED, unfiltered], &[RESTRICTED, installed]] {
            assert!(hint(files).starts_with("check that"), "{files:?}");
        }
    }

    #[test]
    fn the_install_command_survives_a_shell() {
        let path = "/home/o'neill/my $tools/emberd";
        let words = shlex::split(&install_command_for(Path::new(path))).unwrap();
        assert_eq!(words, ["sudo", path, "apparmor", "install"]);
    }

    #[test]
    fn version_4_gets_both_profiles_with_userns() {
        let policy = folder_with(&[("abi/3.0", ""), ("abi/4.0", "")]);
        let [container, host] = &profiles(policy.path(), Path::new("/opt/emberd"))[..] else {
            panic!("expected two profiles");
        };
        assert!(has_rule(container, &format!("profile {CONTAINER_PROFILE} ")));
        assert!(has_rule(host, "profile emberd \"/opt/emberd\" "));
        assert!(has_rule(container, "userns,") && has_rule(host, "userns,"));
    }

    #[test]
    fn version_3_gets_no_rule_that_it_rejects() {
        let policy = folder_with(&[("abi/3.0", "")]);
        let [container] = &profiles(policy.path(), Path::new("/opt/emberd"))[..] else {
            panic!("expected one profile");
        };
        assert!(has_rule(container, "mount,"));
        for rule in ["abi ", "userns", "mqueue"] {
            assert!(!has_rule(container, rule), "{rule}");
        }
    }

    #[test]
    fn a_path_cannot_become_policy() {
        let path = Path::new(OsStr::from_bytes(b"/a \"*\n@{b}\\\xff/emberd-1.0"));
        assert_eq!(literal_pattern(path), r"/a\x20\x22\x2a\x0a\x40\x7bb\x7d\x5c\xff/emberd-1.0");
    }
}
