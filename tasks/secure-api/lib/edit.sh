# Helpers for solution scripts. An edit fails if its anchor is missing, so calibration detects template changes.
set -e

# swap FILE OLD NEW
swap() {
  text=$(cat "$1")
  case $text in
    *"$2"*) printf '%s%s%s\n' "${text%%"$2"*}" "$3" "${text#*"$2"}" > "$1" ;;
    *) echo "$1 no longer holds: $2" >&2; exit 1 ;;
  esac
}

# before FILE ANCHOR LINE
before() {
  swap "$1" "$2" "$3
$2"
}

# mount NAME: serves src/routes/NAME.ts at /NAME and adds it to the OpenAPI document.
mount() {
  before src/app.ts 'import { bookPaths' "import * as $1 from \"./routes/$1.ts\";"
  before src/app.ts '  app.route("/books"' "  app.route(\"/$1\", $1.routes());"
  swap src/app.ts '...bookPaths,' "...bookPaths, ...$1.paths,"
}
