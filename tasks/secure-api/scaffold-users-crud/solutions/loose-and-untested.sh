. "${0%/*}/../../lib/edit.sh"
cat "${0%/*}/reference/src/routes/users.ts" > src/routes/users.ts
swap src/routes/users.ts 'z.string().min(1).max(100), email: z.email().max(254) }).strict()' 'z.string(), email: z.string() })'
mount users
