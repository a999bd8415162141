import assert from "node:assert/strict";
import { execFile, execFileSync, spawnSync } from "node:child_process";
import { once } from "node:events";
import { chmodSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { connect, createServer } from "node:net";
import { resolve } from "node:path";
import { test } from "node:test";
import { createServer as createTlsServer } from "node:tls";
import { promisify } from "node:util";
import { Client } from "emberd";
import { clients, collect, SOCKET, TCP } from "./daemon.mjs";

const scratch = () => mkdtempSync(resolve("scratch-"));

/** What a new process prints, or the message with which it fails. */
function runWith(env, options = {}, flags = []) {
  const program = `import { Client } from "emberd";
    try { console.log((await new Client(${JSON.stringify(options)}).run("print(42)")).stdout); }
    catch (error) { console.log(error.message); }`;
  const args = [...flags, "--input-type=module", "--eval", program];
  return spawnSync(process.execPath, args, { env, encoding: "utf8" }).stdout.trim();
}

/** A stream from a socket that gives one answer, of a kind that a sound daemon would not. */
function streamOf(answer) {
  const socket = `${scratch()}/s`;
  const server = createServer((peer) => {
    peer.once("data", () => peer.end(`HTTP/1.1 ${answer}`));
    server.close();
  }).listen(socket);
  return collect(new Client({ socket }).session("a").stream("pass"));
}

test("the environment says where the daemon is", () => {
  assert.equal(runWith({ XDG_RUNTIME_DIR: process.env.XDG_RUNTIME_DIR }), "42");
  const elsewhere = { XDG_RUNTIME_DIR: scratch() };
  assert.equal(runWith({ ...elsewhere, EMBERD_SOCKET: SOCKET.socket, EMBERD_URL: "" }), "42");
  const remote = { EMBERD_URL: `${TCP.url}/`, EMBERD_API_KEY: `${TCP.api_key}\r\n` };
  assert.equal(runWith({ ...elsewhere, ...remote }), "42");
});

test("https checks the certificate, against EMBERD_CA_FILE too", async (context) => {
  const pem = `${scratch()}/pair.pem`;
  const request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test";
  const options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem];
  execFileSync("openssl", [...request.split(" "), ...options], { stdio: "pipe" });
  const relay = createTlsServer({ key: readFileSync(pem), cert: readFileSync(pem) }, (peer) =>
    peer.pipe(connect(SOCKET.socket)).pipe(peer),
  );
  await once(relay.listen(0, "127.0.0.1"), "listening");
  context.after(() => relay.close());

  const program = `import { Client } from "emberd"; await new Client().run("pass");`;
  const run = (host, roots) =>
    promisify(execFile)(process.execPath, ["--input-type=module", "--eval", program], {
      env: { EMBERD_URL: `https://${host}:${relay.address().port}`, EMBERD_CA_FILE: roots },
    });
  await run("127.0.0.1", pem);
  await assert.rejects(run("127.0.0.1", ""), /self.signed certificate/);
  await assert.rejects(run("localhost", pem), /does not match/);
  await assert.rejects(run("127.0.0.1", `${pem}.absent`), /pair.pem.absent/);
});

test("the program on the path starts a daemon, and another once that has gone", () => {
  const home = mkdtempSync("/tmp/emberd-test-");
  symlinkSync(process.env.TEST_BINARY, `${home}/emberd`);
  const env = {
    PATH: `${home}:${process.env.PATH}`,
    HOME: process.env.HOME,
    XDG_CONFIG_HOME: `${home}/config`,
    EMBERD_SOCKET: `${home}/socket`,
    EMBERD_STATE_DIR: `${home}/state`,
    EMBERD_PACKAGES_STORE: `${home}/store`,
    EMBERD_RUNTIME: "embedded",
  };
  const program = `import { Client } from "emberd";
    import { execFileSync } from "node:child_process";
    const client = new Client();
    const results = await Promise.all([1, 2, 3].map((n) => client.run(\`print(\${n}, end="")\`)));
    execFileSync("emberd", ["stop"]);
    results.push(await client.run("print(4, end='')"));
    console.log(results.map(({ stdout }) => stdout).join(""));`;
  try {
    assert.match(runWith(env, { autostart: false }), /failed/);
    assert.match(runWith({ ...env, EMBERD_PYTHON: "/missing/python" }), /missing.python/);
    const args = ["--input-type=module", "--eval", program];
    const ran = spawnSync(process.execPath, args, { env, encoding: "utf8" });
    assert.equal(ran.stdout, "1234\n", ran.stderr);
    assert.equal(readFileSync(`${home}/state/daemon.log`, "utf8").match(/listening/g).length, 2);
  } finally {
    spawnSync("emberd", ["stop"], { env });
    rmSync(home, { recursive: true });
  }
});

test("a default folder that others may write is refused", () => {
  const TMPDIR = scratch();
  const folder = `${TMPDIR}/emberd-${process.geteuid()}`;
  mkdirSync(folder, 0o700);
  symlinkSync(SOCKET.socket, `${folder}/emberd.sock`);
  assert.equal(runWith({ TMPDIR }), "42");
  chmodSync(folder, 0o777);
  assert.match(runWith({ TMPDIR }), /another user/);
});

test("a browser's build runs on fetch alone", () => {
  assert.equal(runWith({}, TCP, ["--conditions=browser"]), "42");
  assert.match(runWith({}, SOCKET, ["--conditions=browser"]), /needs a `url`/);
});

test("a bad key is refused and never shown", async () => {
  await assert.rejects(new Client({ ...TCP, api_key: "wrong" }).run(""), { code: "unauthorized" });
  const isDiscreet = ({ message }) => message.includes("API key") && !message.includes("sec");
  assert.throws(() => new Client({ ...TCP, api_key: "sec\nret" }), isDiscreet);
});

test("a missing daemon is named", async () => {
  const client = new Client({ socket: `${scratch()}/absent.sock` });
  await assert.rejects(client.sessions(), { code: "transport", message: /absent\.sock/ });
});

test("a stream that goes wrong throws", async () => {
  for (const [answer, code] of [
    ["502 Bad Gateway\r\n\r\n<html>", "transport"],
    ["200 OK\r\n\r\n<html>\n", "transport"],
    ['200 OK\r\n\r\n{"text": "cut', "transport"],
    ["200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\n{}\n\r\n", "transport"],
    ['200 OK\r\n\r\n{"error": "it broke", "traceback": [], "code": "internal"}\n', "internal"],
  ]) {
    await assert.rejects(streamOf(answer), { code }, answer);
  }
});

test("a streamed image is decoded", async () => {
  const events = await streamOf('200 OK\r\n\r\n{"image": "iVA=", "format": "png"}\n');
  const image = { format: "png", data: Uint8Array.of(0x89, 0x50) };
  assert.deepEqual(events, [{ type: "image", image }]);
});

test("a silent run outlasts the five seconds of Node's default agent", async () => {
  const runs = clients.map(([, client]) => client.run("import time; time.sleep(5.2)"));
  for (const { status } of await Promise.all(runs)) assert.equal(status, "ok");
});
