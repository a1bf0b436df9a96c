// Call the cluster. The key travels only in a header, and is kept only for as long as this tab is open.

const KEY_ITEM = "clusterctl key";

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's own error is no JSON.
  throw new ApiError(body?.error ?? { message: `the answer had the status ${response.status}` });
}

export async function getState(timeoutMs) {
  return (await call("console/state", { signal: AbortSignal.timeout(timeoutMs) })).json();
}

/** Yield the events of a streamed chat. Throw if it fails, or if it breaks off before its end. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
  throw new Error("the stream broke off");
}
