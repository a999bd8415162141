//! A copy carries on exactly as the interpreter would have.

use std::path::Path;

use emberd_proto::api::{Fork, Status};
use emberd_proto::session::{SessionOptions, State};
use emberd_testkit::{Daemon, Exited, PATIENCE, Rig, Session, in_every_mode, in_modes, rig};

use super::{fork, fork_snapshot, restore, snapshot, try_fork};
use crate::pythons::installation;

in_every_mode!(a_copy_carries_on_as_plain_python_does, a_copy_keeps_checkpoints_of_its_own);
in_modes!([docker = DockerRecycle, never = DockerNever, shared = EmbeddedShare]:
    frames_charts_and_installed_packages_are_copied,
    a_notebook_carries_on,
);

const BEFORE: &str = include_str!("before.py");
const AFTER: &str = include_str!("after.py");

fn a_copy_carries_on_as_plain_python_does(rig: &Rig) {
    check_copies(rig.shared(), rig.shared().python());
}

#[test]
fn on_every_python_a_copy_carries_on_as_plain_python_does() {
    for prefix in (8..=14).filter_map(|minor| installation(&format!("3.{minor}"))) {
        let python = prefix.join("bin/python3");
        check_copies(&rig!(EmbeddedRecycle).home().set("EMBERD_PYTHON", &python).serve(), &python);
    }
}

/// Compares every kind of copy with one process of `python` that is never copied.
fn check_copies(daemon: &Daemon, python: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let mut plain = std::process::Command::new("sh");
    plain.args(["-c", "umask 022; exec \"$@\"", "sh"]).arg(python);
    plain.args(["-Xutf8", "-c", &format!("{BEFORE}\n{AFTER}")]).current_dir(folder.path());
    let plain = Exited::of(&mut plain, b"");
    let check = |which: &str, session: &Session| {
        assert_eq!(session.run(AFTER).ok(), plain.ok(), "{which}, on {}", python.display());
    };

    let parent = daemon.session("default");
    parent.run(BEFORE).ok();
    snapshot(&parent, "before").unwrap();
    let [branch] = fork(&parent);
    check("the parent", &parent);
    let [grandchild] = fork(&branch);
    check("a branch", &branch);
    drop(branch);
    check("a branch of a branch", &grandchild);
    drop(grandchild);
    check("a branch of a snapshot", &fork_snapshot(&parent, "before").unwrap());
    for _ in 0..2 {
        restore(&parent, "before").unwrap();
        check("the parent, restored", &parent);
    }
}

fn a_copy_keeps_checkpoints_of_its_own(rig: &Rig) {
    let profile = Some("default".into());
    let options = SessionOptions { profile, checkpoint: true, ..SessionOptions::default() };
    let parent = rig.shared().try_session(options).unwrap();
    parent.eval("import os; x = [1]");
    parent.eval("x.append(2)");
    snapshot(&parent, "two").unwrap();
    let [branch] = fork(&parent);
    assert!(branch.undo().unwrap_err().message.contains("no cell to undo"));
    parent.undo().unwrap();
    assert_eq!(parent.eval("x"), "[1]");

    restore(&parent, "two").unwrap();
    assert!(parent.undo().unwrap_err().message.contains("no cell to undo"));
    for session in [&parent, &branch] {
        assert_eq!(session.run("x.clear(); os.abort()").state, State::RolledBack);
        let [after_a_rollback] = fork(session);
        assert_eq!([session.eval("x"), after_a_rollback.eval("x")], ["[1, 2]"; 2]);
    }
}

fn frames_charts_and_installed_packages_are_copied(rig: &Rig) {
    let parent = rig.shared().session("data");
    let run = |session: &Session, code| session.try_run(code, Some(PATIENCE)).unwrap();
    let before = "import numpy as np, pandas as pd, matplotlib.pyplot as plt, tqdm
frame = pd.DataFrame(np.random.default_rng(1).random((250_000, 5)), columns=list('abcde'))
frame['key'] = (frame.a * 10).astype(int).astype(str)
frame.to_parquet('/tmp/frame.parquet'); list(tqdm.tqdm(range(3))); np.random.seed(7)
generator = np.random.default_rng(2); plt.plot([1, 2]); plt.title('before')";
    run(&parent, before).ok();
    // Each environment replaces the last, whose libraries stay loaded.
    run(&parent, "%pip install markupsafe ujson\nimport ujson").ok();
    snapshot(&parent, "one package").unwrap_err();
    snapshot(&parent, "ujson").unwrap();
    run(&parent, "%pip install humanize").ok();

    let after = "import humanize; plt.title('after')
(frame.groupby('key').b.sum().sum(), pd.read_parquet('/tmp/frame.parquet').equals(frame),
 np.linalg.det(frame.iloc[:5, :5]), generator.random(), np.random.rand(), ujson.dumps([1]))";
    let same_numbers = Fork { keep_random_state: true, ..Fork::default() };
    let branch = try_fork(&parent, same_numbers).unwrap().remove(0);
    let [theirs, ours] = [&parent, &branch].map(|session| run(session, after));
    assert_eq!((ours.ok(), &ours.value), (theirs.ok(), &theirs.value));
    assert_eq!((ours.output.images.len(), &ours.output.images), (1, &theirs.output.images));

    restore(&parent, "ujson").unwrap();
    assert_eq!(run(&parent, "import humanize").ended(Status::Error).output.images, []);
    assert_eq!(
        parent.eval("ujson.dumps(len(frame)), np.random.rand()"),
        "('250000', 0.07630828937395717)"
    );
}

fn a_notebook_carries_on(rig: &Rig) {
    let env = vec![("GIVEN".into(), "at the start".into())];
    let options = emberd_proto::api::SessionOptions {
        env,
        profile: Some("default".into()),
        ..Default::default()
    };
    let holder = rig.shared().session("default");
    let made = holder.call(|_| emberd_proto::api::CreateSession { id: None, options }, b"");
    let parent = holder.sibling(made.unwrap().0.id);

    // One that has run no cell has only files.
    parent.write("given", "bytes").unwrap();
    let [blank] = fork(&parent);
    assert_eq!(
        blank.eval("import os; os.environ['GIVEN'], open('given').read()"),
        "('at the start', 'bytes')"
    );

    parent.eval(
        "import asyncio, multiprocessing, os
event = asyncio.Event(); task = asyncio.create_task(event.wait()); await asyncio.sleep(0)
named = multiprocessing.get_context('spawn').Semaphore(2); named.acquire()
def fail(): raise ValueError('from an earlier cell')
'last'",
    );
    let [branch] = fork(&parent);
    assert_eq!(branch.info().execution_count, 1);
    assert_eq!(
        branch.eval("event.set(); _, await task, await asyncio.to_thread(int, '2')"),
        "('last', True, 2)"
    );
    let reopen = "import _multiprocessing; inner = named._semlock
again = _multiprocessing.SemLock._rebuild(0, inner.kind, inner.maxvalue, inner.name)
again.acquire(), named.get_value()";
    assert_eq!([branch.eval(reopen), parent.eval("named.get_value()")], ["(True, 0)", "1"]);
    let failed = branch.run("fail()");
    let traceback =
        failed.ended(Status::Error).outcome.error.as_ref().unwrap().traceback.join("\n");
    assert!(traceback.contains("def fail(): raise"), "{traceback}");
    assert_eq!(
        (&*branch.sh("echo $GIVEN"), branch.run("1").output.files.len()),
        ("at the start\n", 0)
    );

    let running = branch.start("print(); __import__('time').sleep(60)").once_it_prints();
    assert_eq!(running.cancel().state, State::Kept);
}

#[test]
fn no_file_of_the_users_makes_way_for_a_descriptor_of_emberds() {
    let parent = rig!(EmbeddedRecycle).shared().session("default");
    parent.eval("files = [open(f'/tmp/{n}', 'w+') for n in range(250)]");
    let [branch] = fork(&parent);
    let look = "for file in files: file.write(file.name); file.flush()
sum(open(file.name).read() == file.name for file in files)";
    assert_eq!([branch.eval(look), parent.eval(look)], ["250"; 2]);
}
