/** The page's requests to the server. Every URL is relative, so the page also works under a proxy's path prefix. */

/** Chunks that come closer together than this were buffered on the way, and say nothing about the model's speed. */
const SHORTEST_TIMED_SECONDS = 0.05;
/** The server's limit on a body with images. It hangs up on a longer one, which a browser reports as a failure of the network. */
const MOST_BODY_MEBIBYTES = 64;
const TOO_LARGE = `This chat is past the ${MOST_BODY_MEBIBYTES} MiB that a request may have. Remove an image, or start a new chat.`;

/** Calls the API, with a key if the server turns out to want one. */
export class Client {
  #keys;

  /** `keys.current` is the key to send. `keys.ask()` resolves to whether the user has given another. */
  constructor(keys) {
    this.#keys = keys;
  }

  /** The cards of the models that the server has. */
  async models({ asksForKey = true } = {}) {
    const response = await this.#request("v1/models", {}, asksForKey);
    const list = await response.json();
    return list.data;
  }

  /** Yields the chunks of a reply. Throws if the server reports an error, or if the stream ends early. */
  async *chat(fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
    if (new Blob([body]).size > MOST_BODY_MEBIBYTES * 2 ** 20) throw new Error(TOO_LARGE);
    const headers = { "Content-Type": "application/json" };
    const response = await this.#request("v1/chat/completions", { method: "POST", headers, body, signal });
    for await (const line of lines(response.body)) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(`The server reports: ${chunk.error.message}`);
      yield chunk;
    }
    throw new Error("The connection closed before the reply was complete.");
  }

  /** A successful response. A refused key is asked for again until it is right or the user gives up. */
  async #request(url, options, asksForKey = true) {
    for (;;) {
      const headers = new Headers(options.headers);
      if (this.#keys.current) headers.set("Authorization", `Bearer ${this.#keys.current}`);
      const response = await fetch(url, { ...options, headers }).catch((cause) => {
        throw new Error("The server cannot be reached.", { cause });
      });
      if (response.ok) return response;
      const message = await refusal(response);
      const hasNewKey = response.status === 401 && asksForKey && (await this.#keys.ask());
      if (!hasNewKey) throw new Error(message);
    }
  }
}

/** Times the chunks of one reply. Make it just before the request. */
export class SpeedMeter {
  #requestTime = performance.now();
  #firstTextTime = null;
  #chunksWithText = 0;

  /**
   * Takes the next chunk, and returns `{ tokens, perSecond, isExact }`, or undefined before there is any token.
   *
   * Only the last chunk has the server's count. Until then, each chunk with text counts as one token. The clock starts at
   * the first token, which leaves out the queue and the prefill, unless the whole reply has come at once.
   */
  measure(chunk) {
    const now = performance.now();
    const delta = chunk.choices?.[0]?.delta;
    if (delta?.content || delta?.reasoning_content) {
      this.#firstTextTime ??= now;
      this.#chunksWithText += 1;
    }
    const tokens = chunk.usage?.completion_tokens ?? this.#chunksWithText;
    if (tokens === 0) return undefined;
    const decodeSeconds = (now - (this.#firstTextTime ?? now)) / 1000;
    const wholeSeconds = Math.max(now - this.#requestTime, 1) / 1000;
    const isTimed = tokens > 1 && decodeSeconds >= SHORTEST_TIMED_SECONDS;
    const perSecond = isTimed ? (tokens - 1) / decodeSeconds : tokens / wholeSeconds;
    return { tokens, perSecond, isExact: Boolean(chunk.usage) };
  }
}

/** Why a request was refused. A proxy's refusal may not be JSON, and then there is only its status. */
async function refusal(response) {
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `status ${response.status}`;
  return `The server reports: ${message}`;
}

/** Yields the complete lines of a body, wherever the network has split its bytes. A broken connection ends them. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const complete = (unfinished + value).split("\n");
    unfinished = complete.pop();
    yield* complete;
  }
}
