import { EmberdError } from "./errors.js";
import type { Call, Http } from "./http.js";
import { linesWithTools, resultWithTools } from "./tools.js";
import type * as api from "./types.js";
import * as wire from "./wire.js";
import { Workspace } from "./workspace.js";

/** A sandbox that keeps its variables and files between cells. */
export class Session extends Workspace {
  readonly id: string;
  readonly #http: Http;
  readonly #path: string;

  constructor(http: Http, id: string) {
    super(http, id);
    this.id = id;
    this.#http = http;
    this.#path = `/sessions/${wire.encodeSegment(id)}`;
  }

  /** Runs a cell, as a notebook does. */
  async execute(code: string, options: api.CellOptions = {}): Promise<api.Result> {
    return resultWithTools(this.#http, this.#cell(code, options));
  }

  /** Runs a cell, and yields its text and images as they come, then its result. */
  stream(
    code: string,
    options?: api.CellOptions & { outputs_only?: false },
  ): api.Stream<api.CellEvent>;
  stream(code: string, options: api.CellOptions): api.Stream<api.CellEvent | api.DisplayEvent>;
  async *stream(
    code: string,
    options: api.CellOptions = {},
  ): api.Stream<api.CellEvent | api.DisplayEvent> {
    for await (const line of linesWithTools(this.#http, this.#cell(code, options))) {
      const event = wire.decodeCellLine(line);
      if (event) yield event;
      else if ("display" in line && options.outputs_only) yield { type: "display", ...line };
    }
  }

  /** Ends the running cell, if there is one, as `cancelled`. */
  async interrupt(options?: api.Abortable): Promise<void> {
    await this.#http.json(this.#call("POST", "/interrupt", options));
  }

  /**
   * Puts the variables back to before the last cell, in a session made with `checkpoint`. The
   * result's `files` are those that the cell changed, which stay as they are.
   */
  async undo(options?: api.Abortable): Promise<api.Result> {
    return wire.decodeResult(await this.#http.json(this.#call("POST", "/undo", options)));
  }

  /** Makes `count` new sessions with this one's variables, packages and files. */
  async fork(count = 1, { signal, ...options }: api.ForkOptions = {}): Promise<Session[]> {
    const call = { ...this.#call("POST", "/fork"), json: { ...options, count }, signal };
    const { session_ids } = await this.#http.json<{ session_ids: string[] }>(call);
    return session_ids.map((id) => new Session(this.#http, id));
  }

  /** Keeps the variables, packages and files as they are now. */
  snapshot(name: string, { signal, ...options }: api.SnapshotOptions = {}): Promise<api.Snapshot> {
    const json = { ...options, name };
    return this.#http.json({ ...this.#call("POST", "/snapshots"), json, signal });
  }

  /** Ends the session's processes, and goes back to a snapshot. */
  async restore(name: string, options?: api.Abortable): Promise<void> {
    await this.#http.json({ ...this.#call("POST", "/restore", options), json: { name } });
  }

  /** Oldest first. */
  async snapshots(options?: api.Abortable): Promise<api.Snapshot[]> {
    const call = this.#call("GET", "/snapshots", options);
    return (await this.#http.json<{ snapshots: api.Snapshot[] }>(call)).snapshots;
  }

  async deleteSnapshot(name: string, options?: api.Abortable): Promise<void> {
    await this.#http.json(this.#call("DELETE", `/snapshots/${wire.encodeSegment(name)}`, options));
  }

  /** Installs packages, each named as in requirements.txt, and says what was done. */
  async install(packages: readonly string[], options: api.TimedOptions = {}): Promise<string> {
    const json = { packages, timeout: options.timeout };
    const call = { ...this.#call("POST", "/packages", options), json };
    return (await this.#http.json<{ message: string }>(call)).message;
  }

  info(options?: api.Abortable): Promise<api.SessionInfo> {
    return this.#http.json(this.#call("GET", "", options));
  }

  async listFiles(options?: api.Abortable): Promise<api.SandboxFiles> {
    type Answer = { files: wire.WireFile[]; truncated: boolean };
    const answer = await this.#http.json<Answer>(this.#call("GET", "/files", options));
    return { ...answer, files: answer.files.map(wire.decodeFile) };
  }

  /** Writes a file, making its folders. A blob or a stream is never held whole. */
  async writeFile(
    path: api.Path,
    content: api.Content,
    options?: api.Abortable,
  ): Promise<api.SandboxFile> {
    return wire.decodeFile(await this.#http.json({ ...this.#file("PUT", path, options), content }));
  }

  async readFile(path: api.Path, options?: api.Abortable): Promise<Uint8Array> {
    const chunks = [];
    for await (const chunk of this.streamFile(path, options)) chunks.push(chunk as BlobPart);
    return new Uint8Array(await new Blob(chunks).arrayBuffer());
  }

  /** Reads a file without holding it whole. */
  async *streamFile(path: api.Path, options?: api.Abortable): api.Stream<Uint8Array> {
    yield* this.#http.bytes(this.#file("GET", path, options));
  }

  async deleteFile(path: api.Path, options?: api.Abortable): Promise<void> {
    await this.#http.json(this.#file("DELETE", path, options));
  }

  /** Ends the session and any running cell. It is no error if it has ended already. */
  async close(options?: api.Abortable): Promise<void> {
    try {
      await this.#http.json(this.#call("DELETE", "", options));
    } catch (error) {
      const hasEnded =
        error instanceof EmberdError && ["not_found", "expired"].includes(error.code);
      if (!hasEnded) throw error;
    }
  }

  #cell(code: string, { signal, ...options }: api.CellOptions): Call {
    const json = { ...options, code, session_id: this.id };
    return { method: "POST", path: "/execute", json, signal };
  }

  #file(method: Call["method"], path: api.Path, options?: api.Abortable): Call {
    return this.#call(method, `/files/${wire.encodeSegment(path)}`, options);
  }

  #call(method: Call["method"], rest: string, options?: api.Abortable): Call {
    return { method, path: this.#path + rest, signal: options?.signal };
  }
}
