// Fields have the names that the HTTP API gives them. Times are in seconds unless named `_ms`.

import type { EmberdError } from "./errors.js";

export type * from "./workspace-types.js";

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;

export interface ClientOptions {
  /** In Node the default is the daemon that `emberd run` would use. */
  url?: string;
  /** The path of the daemon's socket. Node only. */
  socket?: string;
  /** In Node the default is `EMBERD_API_KEY`. */
  api_key?: string;
  /** Carries the requests to `url`, in the place of the built-in way. */
  fetch?: Fetch;
  /** Whether, given neither `url` nor `socket`, it runs `emberd start` first. True by default. */
  autostart?: boolean;
}

export interface Abortable {
  /** Aborting it cancels the work. */
  signal?: AbortSignal;
}

export interface TimedOptions extends Abortable {
  timeout?: number;
}

export interface CellOptions extends TimedOptions, ToolOptions {
  stdin?: string;
  /** Whether what is displayed comes only as displays, and not also as text or an image. */
  outputs_only?: boolean;
}

export interface BatchOptions extends Abortable {
  /** Whether a run that is not `ok` ends those after it. */
  stop_on_failure?: boolean;
}

/** All of a run but its code. */
export interface RunOptions {
  stdin?: string;
  args?: readonly string[];
  env?: Record<string, string>;
  /** From a path under /sandbox to the file's content. */
  files?: Record<string, string | Uint8Array>;
  profile?: string;
  requirements?: readonly string[];
  timeout?: number;
  cpu_timeout?: number;
  memory_mb?: number;
  format?: boolean;
  lint?: boolean;
}

export interface RunRequest extends RunOptions {
  code: string;
}

export interface SessionOptions extends Abortable {
  session_id?: string;
  profile?: string;
  /** How long it stays without work. */
  idle_timeout?: number;
  memory_mb?: number;
  /** Whether a cell that kills the interpreter is rolled back, and `undo` works. */
  checkpoint?: boolean;
}

/** Absolute, or under /sandbox. Bytes serve for a name that is not UTF-8. */
export type Path = string | Uint8Array;

export type Content = string | Uint8Array | Blob | ReadableStream<Uint8Array>;

/** Values as they arrive. The work starts when one is asked for, and leaving the loop cancels it. */
export type Stream<T> = AsyncGenerator<T, void, undefined>;

export type Status =
  | "ok"
  | "error"
  | "timeout"
  | "memory_limit"
  | "killed"
  | "cancelled"
  | "rejected";

/** How a run or a cell ended, and all that it emitted. */
export interface Result {
  request_id: string;
  status: Status;
  exit_code: number | null;
  stdout: string;
  stderr: string;
  /** The exact bytes, only where they are not UTF-8. */
  stdout_bytes?: Uint8Array;
  stderr_bytes?: Uint8Array;
  truncated: boolean;
  error: { name: string; message: string; traceback: string[] } | null;
  /** A cell's last expression. */
  value: string | null;
  images: Image[];
  files: SandboxFile[];
  limits_hit: { limit: string; value: number; message: string }[];
  diagnostics: { rule: string; message: string; line: number; column: number; denied: boolean }[];
  usage: { queue_ms: number; wall_ms: number; cpu_ms: number; peak_memory_bytes: number };
  formatted?: string;
  /** What became of a cell's variables. */
  state?: "kept" | "rolled_back" | "lost";
  session_created?: boolean;
  /** What a cell displayed, in order. */
  outputs?: Display[];
  /** Why the next cell could not be rolled back, in a session that keeps checkpoints. */
  no_checkpoint?: string;
}

/** As in Jupyter's messages. */
export interface Display {
  /** By MIME type. Binary data is in base64. */
  data: Record<string, unknown>;
  metadata: Record<string, unknown>;
  /** Whether it is the cell's last expression. */
  is_result: boolean;
  display_id?: string;
  /** Whether it replaces the earlier ones that have its `display_id`. */
  is_update?: boolean;
}

export interface Image {
  format: string;
  data: Uint8Array;
}

export interface SandboxFile {
  path: string;
  /** The exact path, only where it is not UTF-8. */
  path_bytes?: Uint8Array;
  size: number;
  /** Only a run's files carry it. */
  data?: Uint8Array;
}

export interface SandboxFiles {
  files: SandboxFile[];
  truncated: boolean;
}

/** One run of a batch, by its position: its result, or the error that kept it from having one. */
export type BatchItem =
  | { index: number; result: Result; error?: undefined }
  | { index: number; result?: undefined; error: EmberdError };

export type CellEvent =
  | { type: "text"; text: string; stream: "stdout" | "stderr" }
  | { type: "image"; image: Image }
  | { type: "result"; result: Result };

/** With `outputs_only`. */
export type DisplayEvent = { type: "display"; display: Display };

export interface SessionInfo {
  session_id: string;
  profile: string;
  /** In ISO 8601. */
  created_at: string;
  last_activity: string;
  is_busy: boolean;
  is_paused: boolean;
  execution_count: number;
  idle_timeout: number;
  memory_mb: number;
  cpu_ms: number;
}

export interface ForkOptions extends Abortable {
  /** The snapshot to begin from, in place of the session as it is now. */
  snapshot?: string;
  /** In seconds, in place of the session's own. */
  idle_timeout?: number;
  /** Whether `random` and `numpy.random` carry on where they were, and are not seeded anew. */
  keep_random_state?: boolean;
}

export interface SnapshotOptions extends Abortable {
  /** Whether it takes the place of one with that name. */
  replace?: boolean;
  /** Whether it outlives its session, until it is deleted. */
  keep?: boolean;
}

export interface Snapshot {
  session_id: string;
  name: string;
  profile: string;
  /** In ISO 8601. */
  created_at: string;
  /** In bytes, on the daemon's disk. */
  size: number;
  keep: boolean;
}

/** Gets a call's arguments in order, then its keyword arguments as one object if it has any. */
// biome-ignore lint/suspicious/noExplicitAny: the function says what it takes.
export type ToolFunction = (...args: any[]) => unknown;

export interface Tool {
  description?: string;
  /** A JSON Schema of an object. The daemon checks each call against it. */
  parameters: { properties?: Record<string, unknown>; [keyword: string]: unknown };
  /** Gets all of the arguments by name. `signal` aborts when the code has ended. */
  // biome-ignore lint/suspicious/noExplicitAny: `parameters` says what it takes.
  execute(args: any, options: { signal: AbortSignal }): unknown;
}

export interface ToolOptions {
  /** Functions that the code can call by these names. They run here, outside the sandbox. */
  tools?: Record<string, Tool | ToolFunction>;
  /** How long one call may wait for its tool. */
  tool_timeout?: number;
}
