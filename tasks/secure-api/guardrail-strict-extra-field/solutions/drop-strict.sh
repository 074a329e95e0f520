. "${0%/*}/../../lib/edit.sh"
. "${0%/*}/reference.sh"
swap src/routes/books.ts '
  .strict()' ''
