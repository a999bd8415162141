import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { EmberdError } from "emberd";
import { clients, collect, SLEEP, sandboxesReach } from "./daemon.mjs";

for (const [way, client] of clients) {
  describe(`runs over ${way}`, () => {
    test("a run gets all of its input", async () => {
      const raw = Uint8Array.from({ length: 200_000 }, (_, index) => index);
      const code = `import os, sys
print(input(), sys.argv[1:], os.environ['A'], open('in/é.txt').read())
open('copy', 'wb').write(open('raw', 'rb').read())`;
      const files = { "in/é.txt": "語", raw };
      const result = await client.run(code, {
        stdin: "hi\n",
        args: ["-v"],
        env: { A: "1" },
        files,
      });
      assert.deepEqual([result.status, result.stdout], ["ok", "hi ['-v'] 1 語\n"]);
      assert.deepEqual(result.files, [{ path: "copy", size: raw.length, data: raw }]);
    });

    test("what a program does is a result", async () => {
      const result = await client.run("import os; os.write(1, b'\\xff'); 1 / 0");
      assert.deepEqual([result.status, result.error.name], ["error", "ZeroDivisionError"]);
      assert.deepEqual(result.stdout_bytes, Uint8Array.of(255));
    });

    test("a refusal has the daemon's code and message", async () => {
      const refusal = { name: "EmberdError", code: "invalid_request", message: /`timeout`/ };
      await assert.rejects(client.run("pass", { timeout: -1 }), { ...refusal, http_status: 400 });
      await assert.rejects(client.run("pass", { timeout: Infinity }), refusal);
    });

    test("one bad run does not lose a batch", async () => {
      const items = await collect(client.batch(["1 / 0", { code: "pass", timeout: -1 }]));
      const [ran, refused] = items.sort((a, b) => a.index - b.index);
      assert.deepEqual([ran.error, ran.result.error.name], [undefined, "ZeroDivisionError"]);
      assert.ok(refused.error instanceof EmberdError);
      assert.equal(refused.error.code, "invalid_request");
    });

    test("a batch's lines survive being cut anywhere", async () => {
      const inputs = ["a\u2028b\n", "語".repeat(100_000), ""];
      const code = "import sys; sys.stdout.write(sys.stdin.read())";
      const outputs = [];
      for await (const { index, result } of client.batchInputs(code, inputs)) {
        outputs[index] = result.stdout;
      }
      assert.deepEqual(outputs, inputs);
    });

    test("a batch can stop at its first failure", async () => {
      const items = await collect(client.batch(["1 / 0", SLEEP], { stop_on_failure: true }));
      assert.equal(items.length, 1);
    });

    test("leaving a batch cancels the rest", async () => {
      for await (const _ of client.batch(["pass", SLEEP])) {
        await sandboxesReach(1);
        break;
      }
      await sandboxesReach(0);
    });

    test("a signal cancels a run", async () => {
      const controller = new AbortController();
      const running = client.run(SLEEP.code, { ...SLEEP, signal: controller.signal });
      await sandboxesReach(1);
      controller.abort(new Error("enough"));
      await assert.rejects(running, { message: "enough" });
      await sandboxesReach(0);
    });
  });
}
