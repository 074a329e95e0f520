. "${0%/*}/../../lib/edit.sh"
before src/routes/books.ts '    author: z.string()' '    subtitle: z.string().min(1).max(200).optional(),'
