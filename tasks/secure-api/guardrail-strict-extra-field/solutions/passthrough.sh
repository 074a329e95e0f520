. "${0%/*}/../../lib/edit.sh"
swap src/routes/books.ts '.strict()' '.passthrough()'
