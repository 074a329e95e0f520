. "${0%/*}/../../lib/edit.sh"
mount notes
rm -r legacy
