//! Builds the agent as a static program, and lists its Python, so that one binary carries both.
//!
//! Stable cargo cannot depend on a binary, nor link one crate statically and another not.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// What the agent is built for.
struct Target {
    name: String,
    linker: Option<String>,
}

fn main() -> io::Result<()> {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..").canonicalize()?;
    let out_dir = PathBuf::from(variable("OUT_DIR"));
    for input in [
        "agent/src",
        "agent/python",
        "agent/snapshot",
        "agent/Cargo.toml",
        "proto/src",
        "Cargo.lock",
        "Cargo.toml",
    ] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let linux = linux_target();
    if let Some(Target { name, .. }) = &linux {
        let agent = build_agent(&variable("CARGO"), &workspace, &out_dir, name)?;
        fs::copy(agent, out_dir.join("emberd-agent"))?;
    } else {
        fs::write(out_dir.join("emberd-agent"), "")?;
    }

    let python = workspace.join("agent/python");
    let mut table = String::new();
    for file in python_files(&python)? {
        let name = file.strip_prefix(&python).expect("it was found there").to_string_lossy();
        let source = format!("/../agent/python/{name}");
        let contents = format!("include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {source:?}))");
        writeln!(table, "({name:?}, {contents}),").expect("a string grows");
    }
    if let Some(target) = linux.filter(|target| target.name.starts_with("x86_64")) {
        build_snapshot_program(&variable("RUSTC"), &workspace, &out_dir, &target)?;
        let contents = r#"include_bytes!(concat!(env!("OUT_DIR"), "/snapshot.bin"))"#;
        writeln!(table, r#"("emberd_sandbox/snapshot.bin", {contents}),"#).expect("a string grows");
    }
    fs::write(out_dir.join("python.rs"), format!("&[{table}]"))
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// A daemon for another system has an agent only if cargo has been given a linker for Linux.
fn linux_target() -> Option<Target> {
    if variable("CARGO_CFG_TARGET_OS") == "linux" {
        return Some(Target { name: variable("TARGET"), linker: env::var("RUSTC_LINKER").ok() });
    }
    let name = format!("{}-unknown-linux-gnu", variable("CARGO_CFG_TARGET_ARCH"));
    let setting = format!("CARGO_TARGET_{}_LINKER", name.replace('-', "_").to_uppercase());
    println!("cargo::rerun-if-env-changed={setting}");
    env::var(setting).ok().map(|linker| Target { name, linker: Some(linker) })
}

fn build_agent(cargo: &str, workspace: &Path, out_dir: &Path, target: &str) -> io::Result<PathBuf> {
    // Beside the profiles' own folders, so that debug, release and clippy builds share one agent.
    let build_dir = out_dir.ancestors().find(|folder| folder.ends_with("build"));
    let target_dir =
        build_dir.and_then(|it| it.ancestors().nth(2)).unwrap_or(out_dir).join("static");
    let status = Command::new(cargo)
        .args(["build", "--package", "emberd-agent", "--profile", "agent", "--target", target])
        .arg("--target-dir")
        .arg(&target_dir)
        .current_dir(workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err(io::Error::other("the agent did not build; it needs a static C library"));
    }
    Ok(target_dir.join(target).join("agent/emberd-agent"))
}

/// A flat file of machine code, with no C library, for the address in `link.ld`.
fn build_snapshot_program(
    rustc: &str,
    workspace: &Path,
    out_dir: &Path,
    target: &Target,
) -> io::Result<()> {
    let status = Command::new(rustc)
        .args(["main.rs", "--edition=2024", "--crate-name=snapshot", "--target", &target.name])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Clto", "-Ccodegen-units=1"])
        .args(["-Crelocation-model=pie", "-Ctarget-feature=+crt-static"])
        .arg("-Clink-args=-nostdlib -nostartfiles -Wl,--no-pie,--build-id=none,-T,link.ld")
        .args(target.linker.iter().map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(out_dir.join("snapshot.bin"))
        .current_dir(workspace.join("agent/snapshot"))
        .status()?;
    status.success().then_some(()).ok_or(io::Error::other("agent/snapshot did not build"))
}

fn python_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(python_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "py") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
