import { Http } from "./http.js";
import { Session } from "./session.js";
import { resultWithTools } from "./tools.js";
import type * as api from "./types.js";
import { type BatchLine, decodeBatchLine, encodeRun } from "./wire.js";

/** The way to a daemon. It holds nothing that needs closing. */
export class Client {
  readonly #http: Http;

  constructor(options: api.ClientOptions = {}) {
    this.#http = new Http(options);
  }

  /** Runs a script in a fresh sandbox. */
  async run(
    code: string,
    options: api.RunOptions & api.ToolOptions & api.Abortable = {},
  ): Promise<api.Result> {
    const { signal, ...run } = options;
    const json = encodeRun({ ...run, code });
    return resultWithTools(this.#http, { method: "POST", path: "/runs", json, signal });
  }

  /** Runs many scripts, each in a fresh sandbox, and yields each as it ends. */
  batch(
    runs: readonly (string | api.RunRequest)[],
    { signal, ...options }: api.BatchOptions = {},
  ): api.Stream<api.BatchItem> {
    const encoded = runs.map((run) => (typeof run === "string" ? { code: run } : encodeRun(run)));
    return this.#batch({ ...options, runs: encoded }, signal);
  }

  /** A batch that runs one script once for each stdin. */
  batchInputs(
    code: string,
    inputs: readonly string[],
    { signal, ...options }: Omit<api.RunOptions, "stdin"> & api.BatchOptions = {},
  ): api.Stream<api.BatchItem> {
    return this.#batch(encodeRun({ ...options, code, inputs }), signal);
  }

  async createSession({ signal, ...json }: api.SessionOptions = {}): Promise<Session> {
    const call = { method: "POST", path: "/sessions", json, signal } as const;
    return this.session((await this.#http.json<api.SessionInfo>(call)).session_id);
  }

  /** The session of this name. If there is none, its first cell makes it. */
  session(id: string): Session {
    return new Session(this.#http, id);
  }

  async sessions({ signal }: api.Abortable = {}): Promise<api.SessionInfo[]> {
    type Answer = { sessions: Record<string, api.SessionInfo> };
    const answer = await this.#http.json<Answer>({ method: "GET", path: "/sessions", signal });
    return Object.values(answer.sessions);
  }

  /** The snapshots of every session, those that have ended too. */
  async snapshots({ signal }: api.Abortable = {}): Promise<api.Snapshot[]> {
    const call = { method: "GET", path: "/snapshots", signal } as const;
    return (await this.#http.json<{ snapshots: api.Snapshot[] }>(call)).snapshots;
  }

  async *#batch(json: object, signal: AbortSignal | undefined): api.Stream<api.BatchItem> {
    const lines = this.#http.lines<BatchLine>({ method: "POST", path: "/batch", json, signal });
    for await (const line of lines) yield decodeBatchLine(line);
  }
}
