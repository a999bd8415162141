// Requests, and their answers as bytes, as one JSON value or as lines of them.

import { locate } from "#platform";
import { EmberdError, invalid, type Problem } from "./errors.js";
import type { Endpoint } from "./platform/web.js";
import type { ClientOptions, Content, Stream } from "./types.js";

export interface Call {
  method: "GET" | "POST" | "PUT" | "DELETE";
  path: string;
  json?: object;
  content?: Content;
  signal: AbortSignal | undefined;
}

export class Http {
  readonly #endpoint: Endpoint;

  constructor(options: ClientOptions) {
    if (options.socket && (options.url || options.fetch)) {
      throw new TypeError("`socket` goes with neither `url` nor `fetch`");
    }
    this.#endpoint = locate(options);
    // The platform would refuse it too, but show it.
    if (/[^ -~]/.test(this.#endpoint.key?.trim() ?? "")) {
      throw new TypeError("the API key has a character that a header cannot carry");
    }
  }

  async json<T>(call: Call): Promise<T> {
    const pieces = [];
    for await (const piece of this.#text(call, "application/json")) pieces.push(piece);
    return parse(pieces.join(""));
  }

  async *lines<T>(call: Call): Stream<T> {
    let line = "";
    for await (const piece of this.#text(call, "application/x-ndjson")) {
      const parts = piece.split("\n");
      const rest = parts.pop();
      for (const end of parts) {
        yield parse(line + end);
        line = "";
      }
      line += rest;
    }
    if (line) throw foreign(line);
  }

  async *bytes(call: Call, accept = "*/*"): Stream<Uint8Array> {
    const init = this.#init(call, accept);
    const { name, url, fetch } = this.#endpoint;
    let reader: ReadableStreamDefaultReader<Uint8Array> | undefined;
    try {
      call.signal?.throwIfAborted();
      const response = await fetch(`${url.replace(/\/$/, "")}/api/v1${call.path}`, init);
      if (!response.ok) throw refusal(response.status, await response.text());
      reader = response.body?.getReader();
      for (let next = await reader?.read(); next && !next.done; next = await reader?.read()) {
        yield next.value;
      }
    } catch (cause) {
      call.signal?.throwIfAborted();
      if (cause instanceof EmberdError) throw cause;
      const message = `the request to ${name} failed: ${cause}`;
      const hint = reader ? undefined : "is `emberd serve` running?";
      throw new EmberdError({ code: "transport", message, hint }, { cause });
    } finally {
      // Hanging up is what cancels the work. A stream that has failed says so again here.
      await reader?.cancel().catch(() => {});
    }
  }

  async *#text(call: Call, accept: string): Stream<string> {
    const decoder = new TextDecoder();
    for await (const bytes of this.bytes(call, accept)) {
      yield decoder.decode(bytes, { stream: true });
    }
  }

  #init({ method, json, content, signal }: Call, accept: string): RequestInit & { duplex: "half" } {
    const key = this.#endpoint.key?.trim();
    const headers = {
      accept,
      ...(key && { authorization: `Bearer ${key}` }),
      ...(json && { "content-type": "application/json" }),
    };
    const body = json ? JSON.stringify(json, finite) : (content as BodyInit | undefined);
    return { method, headers, body, signal, duplex: "half" };
  }
}

/** JSON would make `Infinity` and `NaN` null, which the daemon takes for "the default". */
function finite(name: string, value: unknown): unknown {
  if (typeof value !== "number" || Number.isFinite(value)) return value;
  throw invalid(`\`${name}\` cannot be ${value}`);
}

function parse<T>(text: string, http_status?: number): T {
  try {
    return JSON.parse(text);
  } catch {
    throw foreign(text, http_status);
  }
}

function refusal(http_status: number, text: string): EmberdError {
  const problem = parse<{ error?: Problem } | null>(text, http_status)?.error;
  return problem?.code ? new EmberdError(problem, { http_status }) : foreign(text, http_status);
}

function foreign(text: string, http_status?: number): EmberdError {
  const message = `the answer is not emberd's: ${JSON.stringify(text.slice(0, 200))}`;
  return new EmberdError({ code: "transport", message }, { http_status });
}
