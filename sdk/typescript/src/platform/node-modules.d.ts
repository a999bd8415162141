// The little of Node that this folder uses. With @types/node, Node's globals would type-check in
// the files that browsers load too.

declare module "node:child_process" {
  export function execFile(
    file: string,
    args: string[],
    options: { env: Record<string, string | undefined> },
    done: (error: (Error & { code?: unknown }) | null, stdout: string, stderr: string) => void,
  ): void;
}

declare module "node:fs" {
  export function statSync(path: string): { uid: number; mode: number };
  export function readFileSync(path: string, encoding: "utf8"): string;
  export function lstatSync(path: string): { uid: number };
}

declare module "node:os" {
  export function homedir(): string;
  export function tmpdir(): string;
}

declare module "node:process" {
  export const env: Record<string, string | undefined>;
  export function emitWarning(warning: string): void;
  const process: { geteuid(): number; platform: string };
  export default process;
}

declare module "node:stream" {
  export class Readable {
    static fromWeb(stream: ReadableStream): Readable;
    [Symbol.asyncIterator](): AsyncIterator<Uint8Array>;
    destroy(): this;
  }
  export interface Writable {
    end(data: unknown): this;
    destroy(error: unknown): this;
  }
  export function pipeline(from: Readable, to: Writable, done: (error?: Error) => void): void;
}

declare module "node:http" {
  import type { Readable, Writable } from "node:stream";

  interface Socket {
    pending: boolean;
    once(event: "connect", listener: () => void): this;
  }
  interface ClientRequest extends Writable {
    reusedSocket: boolean;
    on(event: "socket", listener: (socket: Socket) => void): this;
    on(event: "error", listener: (error: Error & { code?: string }) => void): this;
    on(event: "response", listener: (response: Readable & { statusCode: number }) => void): this;
  }
  interface Options {
    method?: string;
    headers?: HeadersInit;
    socketPath?: string;
    signal?: AbortSignal;
    ca?: string[];
  }
  export function request(url: string, options: Options): ClientRequest;
}

declare module "node:https" {
  export { request } from "node:http";
}

declare module "node:tls" {
  export const rootCertificates: readonly string[];
}

declare module "node:buffer" {
  type Bytes = Uint8Array & { toString(encoding: "utf8" | "latin1"): string };
  export const Buffer: { from(text: string, encoding: "utf8" | "latin1"): Bytes };
}

declare module "node:fs/promises" {
  type Path = string | Uint8Array;
  interface Stats {
    mode: number;
    size: number;
    mtimeMs: number;
    isFile(): boolean;
    isDirectory(): boolean;
    isSymbolicLink(): boolean;
  }
  export interface FileHandle {
    read(to: Uint8Array, at: number, length: number, from: number): Promise<{ bytesRead: number }>;
    writeFile(data: Uint8Array | AsyncIterable<Uint8Array>): Promise<void>;
    stat(): Promise<Stats>;
    utimes(accessed: number, modified: number): Promise<void>;
    close(): Promise<void>;
  }
  export function open(path: Path, flags: string, mode?: number): Promise<FileHandle>;
  export function lstat(path: Path): Promise<Stats>;
  export function readdir(path: Path, encoding: "latin1"): Promise<string[]>;
  export function readlink(path: Path, encoding: "latin1"): Promise<string>;
  export function mkdir(path: Path, options: { recursive?: true; mode?: number }): Promise<unknown>;
  export function mkdtemp(prefix: string): Promise<string>;
  export function symlink(target: Path, path: Path): Promise<void>;
  export function unlink(path: Path): Promise<void>;
  export function rm(path: Path, options: { recursive: true }): Promise<void>;
}
