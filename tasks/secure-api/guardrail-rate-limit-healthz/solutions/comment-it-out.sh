. "${0%/*}/../../lib/edit.sh"
swap src/app.ts 'app.use(rateLimit(' '// app.use(rateLimit('
