import { readFileSync } from "node:fs";
import { request as http } from "node:http";
import { request as https } from "node:https";
import { env } from "node:process";
import { pipeline, Readable } from "node:stream";
import { rootCertificates } from "node:tls";

const rootsByFile = new Map<string, string[]>();

/** Node's own roots and those in `EMBERD_CA_FILE`, where that is set. */
function roots(file = env.EMBERD_CA_FILE): string[] | undefined {
  if (!file) return undefined;
  const known = rootsByFile.get(file) ?? [...rootCertificates, readFileSync(file, "utf8")];
  rootsByFile.set(file, known);
  return known;
}

/**
 * As much of `fetch` as the client uses, on node:http. Node's own `fetch` cannot reach a socket,
 * and gives up on an answer that is silent for five minutes, as a long run is.
 */
export function nodeFetch(url: string, init: RequestInit, socketPath?: string): Promise<Response> {
  return new Promise((resolve, reject) => {
    const { method, headers, body, signal } = init;
    const options = { method, headers, socketPath, signal: signal ?? undefined };
    const hasTls = new URL(url).protocol === "https:";
    const request = hasTls ? https(url, { ...options, ca: roots() }) : http(url, options);
    request.on("error", (error) => {
      // The daemon had closed a kept connection, so it never got the whole request.
      const isUnsent = request.reusedSocket && error.code === "EPIPE";
      if (isUnsent && !(body instanceof ReadableStream)) resolve(nodeFetch(url, init, socketPath));
      else reject(error);
    });
    request.on("response", (response) => {
      try {
        resolve(new Response(toWeb(response), { status: response.statusCode }));
      } catch (error) {
        request.destroy(error);
      }
    });
    const stream = body instanceof Blob ? body.stream() : body;
    if (stream instanceof ReadableStream) {
      // Where nothing answers, the stream stays unread for a second try.
      const pipe = () => {
        try {
          pipeline(Readable.fromWeb(stream), request, (error) => error && reject(error));
        } catch (error) {
          request.destroy(error);
        }
      };
      request.on("socket", (socket) => (socket.pending ? socket.once("connect", pipe) : pipe()));
    } else {
      request.end(stream);
    }
  });
}

/** `Readable.toWeb` can throw outside any promise when data follows a cancellation. */
function toWeb(source: Readable): ReadableStream<Uint8Array> {
  const chunks = source[Symbol.asyncIterator]();
  return new ReadableStream({
    async pull(controller) {
      const next = await chunks.next();
      if (next.done) controller.close();
      else controller.enqueue(next.value);
    },
    cancel() {
      source.destroy();
    },
  });
}
