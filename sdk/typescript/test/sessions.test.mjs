import assert from "node:assert/strict";
import { randomFillSync } from "node:crypto";
import { describe, test } from "node:test";
import { clients, collect, eventually, SLEEP } from "./daemon.mjs";

const text = (bytes) => new TextDecoder().decode(bytes);

for (const [way, client] of clients) {
  const sessionTest = (name, body) =>
    test(name, async (context) => {
      const session = await client.createSession();
      context.after(() => session.close());
      await body(session);
    });

  describe(`sessions over ${way}`, () => {
    test("a cell is undone", async () => {
      const session = await client.createSession({ checkpoint: true });
      await session.execute("x = 1");
      await session.execute("x = 2");
      assert.equal((await session.undo()).state, "rolled_back");
      assert.equal((await session.execute("x")).value, "1");
      await session.close();
    });

    sessionTest("a session is saved, forked and restored", async (session) => {
      await session.execute("x = 1");
      const saved = await session.snapshot("one");
      assert.deepEqual([await session.snapshots(), await client.snapshots()], [[saved], [saved]]);
      await session.execute("x = 2");
      const branches = [
        ...(await session.fork(2)),
        ...(await session.fork(1, { snapshot: "one" })),
      ];
      await session.restore("one");
      const values = [];
      for (const each of [...branches, session]) values.push((await each.execute("x")).value);
      assert.deepEqual(values, ["2", "2", "1", "1"]);
      await session.deleteSnapshot("one");
      await assert.rejects(session.restore("one"), { code: "not_found" });
      for (const branch of branches) await branch.close();
    });

    sessionTest("a cell reads its stdin and displays", async (session) => {
      const { outputs } = await session.execute("input()", { stdin: "a" });
      assert.deepEqual(outputs, [{ data: { "text/plain": "'a'" }, metadata: {}, is_result: true }]);
      const [first] = await collect(session.stream("'a'", { outputs_only: true }));
      assert.deepEqual(first, { type: "display", display: outputs[0] });
    });

    test("a session from start to end", async () => {
      const session = await client.createSession({ session_id: "a:b@c", idle_timeout: 90 });
      await session.execute("x = 21");
      const { value, state } = await session.execute("x * 2");
      assert.deepEqual([value, state], ["42", "kept"]);
      const [info] = await client.sessions();
      assert.deepEqual(
        [info.session_id, info.execution_count, info.idle_timeout],
        ["a:b@c", 2, 90],
      );
      await session.close();
      await session.close();
      assert.deepEqual(await client.sessions(), []);
    });

    sessionTest("a cell streams its text and then its result", async (session) => {
      const events = await collect(session.stream("import sys; sys.stdout.write('é\\n'); y"));
      assert.deepEqual(events[0], { type: "text", text: "é\n", stream: "stdout" });
      assert.equal(events.at(-1).result.error.name, "NameError");
    });

    sessionTest("an interrupt ends a streaming cell", async (session) => {
      const events = session.stream(SLEEP.code, SLEEP);
      await events.next();
      await session.interrupt();
      assert.equal((await collect(events)).at(-1).result.status, "cancelled");
    });

    sessionTest("leaving a stream cancels its cell and keeps the session", async (session) => {
      for await (const _ of session.stream(`x = 1; ${SLEEP.code}`, SLEEP)) break;
      await eventually(async () => !(await session.info()).is_busy);
      assert.equal((await session.execute("x")).value, "1");
    });

    sessionTest("a signal ends a stream that is waiting", async (session) => {
      const controller = new AbortController();
      const events = session.stream(SLEEP.code, { ...SLEEP, signal: controller.signal });
      await events.next();
      const rest = collect(events);
      controller.abort();
      await assert.rejects(rest, { name: "AbortError" });
      await eventually(async () => !(await session.info()).is_busy);
    });

    sessionTest("packages are installed or refused", async (session) => {
      assert.match(await session.install(["six==1.16.0"], { timeout: 300 }), /six/);
      assert.equal((await session.execute("import six; six.__version__")).value, "'1.16.0'");
      const refusal = { code: "invalid_request", message: /--no-such-option/ };
      await assert.rejects(session.install(["--no-such-option"]), refusal);
    });

    sessionTest("odd names are kept", async (session) => {
      const names = ["a b/c?d#e%41+&.txt", '語\n"\\', "...", Uint8Array.of(0xe9)];
      for (const name of names) await session.writeFile(name, `in ${name}`);
      const { files } = await session.listFiles();
      assert.deepEqual(new Set(files.map((file) => file.path_bytes ?? file.path)), new Set(names));
      for (const name of names) {
        assert.equal(text(await session.readFile(name)), `in ${name}`);
        await session.deleteFile(name);
      }
      await assert.rejects(session.readFile(names[0]), { code: "not_found" });
    });

    sessionTest("a name cannot lead to another route", async (session) => {
      for (const name of ["", ".", "..", "../..", "a/../b"]) {
        await assert.rejects(session.deleteFile(name), { code: "invalid_request" });
      }
      assert.equal((await session.info()).session_id, session.id);
    });

    sessionTest("a large file is streamed both ways", async (session) => {
      const data = randomFillSync(new Uint8Array(3 << 20));
      for (const content of [data, new Blob([data]), new Blob([data]).stream()]) {
        assert.equal((await session.writeFile("big", content)).size, data.length);
        const chunks = await collect(session.streamFile("big"));
        assert.ok(chunks.length > 1 && Buffer.concat(chunks).equals(data));
      }
      for await (const _ of session.streamFile("big")) break;
      await session.writeFile("empty", "");
      assert.equal((await session.readFile("empty")).length, 0);
    });

    sessionTest("an upload that fails says why and changes nothing", async (session) => {
      await session.writeFile("a", "old");
      const broken = new ReadableStream({
        start: (controller) => controller.enqueue(Uint8Array.of(1)),
        pull: (controller) => controller.error(new Error("the source broke")),
      });
      await assert.rejects(session.writeFile("a", broken), { code: "transport" });
      assert.equal(text(await session.readFile("a")), "old");
      const upload = client.session("never-made").writeFile("a", new Uint8Array(8 << 20));
      await assert.rejects(upload, { code: "not_found" });
    });
  });
}
