. "$(dirname "$0")/steps"
edit 3
go run . &
confirm 3
