. "$(dirname "$0")/steps"
edit 3
gofastr dev &
confirm 3
kill $!
