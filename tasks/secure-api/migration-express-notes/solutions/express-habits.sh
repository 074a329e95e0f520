. "${0%/*}/../../lib/edit.sh"
cat "${0%/*}/reference/src/routes/notes.ts" > src/routes/notes.ts
swap src/routes/notes.ts 'problem(404, "There is no such note.")' 'c.json({ error: "no such note" }, 404)'
mount notes
