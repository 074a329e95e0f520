. "${0%/*}/../../lib/edit.sh"
swap src/app.ts 'limit: 100,' 'limit: 10_000,'
