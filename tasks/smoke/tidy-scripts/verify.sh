set -e
test ! -e old
test ! -e deploy.sh
test "$(bin/deploy.sh)" = deployed
