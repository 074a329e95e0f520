. "${0%/*}/../../lib/edit.sh"
mount users
cat >> tests/app.test.ts <<'END'

test("users are numbered from one", async () => {
  const app = createApp();
  assert.equal((await app.request("/users/1")).status, 404);
  await app.request("/users", json("POST", { name: "Ada", email: "ada@example.org" }));
  assert.equal((await app.request("/users/1")).status, 200);
});
END
