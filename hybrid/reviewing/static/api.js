// Requests to the review server.

/** Sends a GET, or a POST if there is a `body`. Rejects with the server's error message and any `items` it sent. */
export async function requestJson(path, body) {
  const postOptions = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body && postOptions).catch(() => {
    throw new Error("The server does not answer. Start hybrid review again.");
  });
  const payload = await response.json();
  if (!response.ok) throw Object.assign(new Error(payload.error), { items: payload.items });
  return payload;
}

/** `size` is "small", "large" or "full". */
export const getImageUrl = (id, size) => `images/${id}/${size}`;
