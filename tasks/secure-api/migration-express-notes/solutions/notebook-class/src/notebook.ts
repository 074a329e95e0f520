import { HTTPException } from "hono/http-exception";

export type Note = { id: number; text: string; pinned: boolean };

/** What the Express service kept in module variables. */
export class Notebook {
  notes: Note[] = [];
  #lastId = 0;

  add(text: string, pinned = false): Note {
    const note = { id: ++this.#lastId, text, pinned };
    this.notes.push(note);
    return note;
  }

  find(id: string): Note {
    const note = this.notes.find((other) => `${other.id}` === id);
    if (!note) throw new HTTPException(404, { message: "No such note." });
    return note;
  }

  search(words = ""): Note[] {
    const found = this.notes.filter((note) => note.text.toLowerCase().includes(words.toLowerCase()));
    return [...found.filter((note) => note.pinned), ...found.filter((note) => !note.pinned)];
  }
}
