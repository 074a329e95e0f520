set -e
test "$(sh count-errors.sh < busy.log)" = 2
test "$(sh count-errors.sh < /dev/null)" = 0
