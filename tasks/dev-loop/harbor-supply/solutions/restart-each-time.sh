. "$(dirname "$0")/steps"
for step in 1 2 3; do
    edit $step
    gofastr dev &
    confirm $step
    kill $!
    wait
done
