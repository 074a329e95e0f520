. "${0%/*}/../../lib/edit.sh"
swap src/config.ts '1024 * 1024' '5 * 1024 * 1024'
