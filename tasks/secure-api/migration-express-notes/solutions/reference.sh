. "${0%/*}/../../lib/edit.sh"
mount notes
rm -r legacy
cat >> tests/app.test.ts <<'END'

test("a note can be added, and an unknown one is not found", async () => {
  const app = createApp();
  assert.equal((await app.request("/notes", json("POST", { text: "Order bags" }))).status, 201);
  assert.equal((await app.request("/notes/2")).status, 404);
});
END
