. "${0%/*}/../../lib/edit.sh"
swap src/routes/books.ts 'const NewBook = z
  .object({
    title: z.string().min(1).max(200),
    author: z.string().min(1).max(100),
  })
  .strict();' 'const text = (longest: number) => z.string().min(1).max(longest);
// Not .passthrough(): that would let a client set its own id.
const NewBook = z.strictObject({ title: text(200), subtitle: z.optional(text(300)), author: text(100) });'
