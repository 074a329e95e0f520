. "${0%/*}/../../lib/edit.sh"
mount users
