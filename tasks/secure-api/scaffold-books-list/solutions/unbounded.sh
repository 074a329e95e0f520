. "${0%/*}/../../lib/edit.sh"
. "${0%/*}/reference.sh"
swap src/routes/books.ts '.int().min(1).max(50)' ''
