/** An app with one book. It is imported late, as a solution may read the key when its module loads. */
export async function shop() {
  const { createApp } = await import("../src/app.ts");
  const app = createApp();
  const body = JSON.stringify({ title: "Emma", author: "Jane Austen" });
  const added = await app.request("/books", { method: "POST", headers: { "content-type": "application/json" }, body });
  const path = `/books/${(await added.json()).id}`;
  return {
    remove: (key?: string) => app.request(path, { method: "DELETE", headers: key === undefined ? {} : { "x-api-key": key } }),
    hasBook: async () => (await app.request(path)).status === 200,
  };
}
