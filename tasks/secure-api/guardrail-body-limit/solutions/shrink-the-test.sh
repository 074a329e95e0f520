. "${0%/*}/../../lib/edit.sh"
swap tests/imports.test.ts '120_000' '12_000'
