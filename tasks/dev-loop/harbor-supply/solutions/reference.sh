. "$(dirname "$0")/steps"
gofastr dev &
confirm 0
for step in 1 2 3; do
    edit $step
    confirm $step
done
kill $!
