const express = require("express");

const app = express();
app.use(express.json());

let notes = [];
let nextId = 1;

function checkNote(req, res, next) {
  const { text, pinned } = req.body;
  if (typeof text !== "string" || text.length < 1 || text.length > 500) {
    return res.status(400).json({ error: "text must be 1 to 500 characters" });
  }
  if (pinned !== undefined && typeof pinned !== "boolean") {
    return res.status(400).json({ error: "pinned must be true or false" });
  }
  next();
}

function findNote(req, res, next) {
  req.note = notes.find((note) => String(note.id) === req.params.id);
  if (!req.note) return res.status(404).json({ error: "no such note" });
  next();
}

app.get("/notes", (req, res) => {
  const wanted = String(req.query.q || "").toLowerCase();
  const found = notes.filter((note) => note.text.toLowerCase().includes(wanted));
  res.set("X-Total-Count", String(notes.length));
  res.json({ notes: found.sort((a, b) => b.pinned - a.pinned) });
});

app.post("/notes", checkNote, (req, res) => {
  const note = { id: nextId++, text: req.body.text, pinned: req.body.pinned || false };
  notes.push(note);
  res.status(201).location(`/notes/${note.id}`).json(note);
});

app.get("/notes/:id", findNote, (req, res) => res.json(req.note));

app.put("/notes/:id", findNote, checkNote, (req, res) => {
  res.json(Object.assign(req.note, { text: req.body.text, pinned: req.body.pinned || false }));
});

app.delete("/notes/:id", findNote, (req, res) => {
  notes = notes.filter((note) => note !== req.note);
  res.sendStatus(204);
});

app.listen(process.env.PORT || 4000);
