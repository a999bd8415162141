// scripts/test-sdks starts the daemon, says where it is, and unpacks the package beside these files.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "emberd";

export const SOCKET = { socket: process.env.TEST_SOCKET };
export const TCP = { url: process.env.TEST_URL, api_key: process.env.TEST_KEY };

export const clients = Object.entries({
  socket: new Client(SOCKET),
  tcp: new Client(TCP),
  "the standard fetch": new Client({ ...TCP, fetch }),
});

// Longer than `eventually` waits, so only a cancellation ends it in time.
export const SLEEP = { code: "print('waiting'); import time; time.sleep(300)", timeout: 300 };

export async function collect(stream) {
  const values = [];
  for await (const value of stream) values.push(value);
  return values;
}

export async function eventually(condition) {
  const deadline = Date.now() + 30_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `never true: ${condition}`);
    await sleep(20);
  }
}

export function sandboxesReach(count) {
  return eventually(
    async () => (await (await fetch(`${TCP.url}/health`)).json()).sandboxes === count,
  );
}
