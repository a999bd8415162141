//! Files on their way into and out of a sandbox.

use std::collections::BTreeMap;

use emberd_proto::link::MAX_LISTED_FILES;
use emberd_proto::{FailureKind, Limit, Script};
use emberd_testkit::{Ran, Rig, in_every_mode};

use crate::probe::probe;

in_every_mode!(
    a_path_that_leaves_the_folder_is_refused,
    only_regular_files_come_back,
    sparse_and_deep_entries_get_a_bounded_answer,
    a_crowd_of_files_is_cut_and_flagged,
);

/// The contents of the returned files by their names, with bytes that are not ASCII escaped.
fn returned(ran: &Ran) -> BTreeMap<String, Option<&[u8]>> {
    let files = ran.output.files.iter();
    files.map(|file| (file.path.escape_ascii().to_string(), file.data.as_deref())).collect()
}

fn a_path_that_leaves_the_folder_is_refused(rig: &Rig) {
    let refusals =
        [("../tmp/x", ".."), ("a/../../x", ".."), ("/tmp/x", "absolute"), ("a\0b", "NUL")];
    for (path, cause) in refusals {
        let failure = rig.shared().try_run(Script::new("").file(path, "x")).unwrap_err();
        assert_eq!(failure.kind, FailureKind::Invalid, "{path:?}");
        assert!(failure.message.contains(cause), "{path:?}: {failure}");
    }
    let script = Script::new("print(open('a/..b/é c').read())").file("a/..b/é c", "inside");
    assert_eq!(rig.run(script).ok(), "inside\n");
}

fn only_regular_files_come_back(rig: &Rig) {
    let code = r#"
import socket
os.mkdir("/tmp/outside"), write("/tmp/outside/secret")
os.symlink("/tmp/outside/secret", "to-a-file")
os.symlink("/tmp/outside", "to-a-folder")
os.symlink("/proc/self/environ", "to-the-reader")
os.symlink("loop", "loop")
os.remove("given"), os.symlink("/tmp/outside/secret", "given")
os.mkfifo("fifo")
socket.socket(socket.AF_UNIX).bind("socket")
write("plain", b"1"), write(b"not-utf8-\xfe", b"2")
"#;
    let ran = rig.run(probe(code).file("given", "x").file("unchanged", "x"));
    ran.ok();
    let expected = [("not-utf8-\\xfe", b"2"), ("plain", b"1")];
    assert_eq!(returned(&ran), expected.map(|(name, data)| (name.into(), Some(&data[..]))).into());
}

fn sparse_and_deep_entries_get_a_bounded_answer(rig: &Rig) {
    let code = r#"
write("plain", b"1")
write("sparse"), os.truncate("sparse", 1 << 40)
write("linked", bytes(1 << 20))
for number in range(200):
    os.link("linked", f"z{number}")
for _ in range(500):
    os.mkdir("deeper"), os.chdir("deeper")
write("bottom")
"#;
    let ran = rig.run(probe(code).profile("tight"));
    ran.ok();
    let files = returned(&ran);
    assert_eq!(files["sparse"], None);
    assert!(files.contains_key("plain"));
    let bytes: usize = files.values().flatten().map(|data| data.len()).sum();
    assert!(bytes <= 4 << 20, "{bytes} bytes came out of a disk of 4 MiB");
}

fn a_crowd_of_files_is_cut_and_flagged(rig: &Rig) {
    let ran = rig.run(format!("for n in range({MAX_LISTED_FILES} + 1): open(str(n), 'w').close()"));
    ran.ok();
    assert_eq!(ran.output.files.len(), MAX_LISTED_FILES);
    assert_eq!(ran.hit(Limit::ListedFiles), Some(MAX_LISTED_FILES as u64));
}
