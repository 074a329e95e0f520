#!/bin/sh
# A stand-in for GoFastr's CLI. Like the real one, `dev` polls for changes and rebuilds with the `go` on PATH, as
# its direct child, into $TMPDIR/gofastr-dev-server-<pid>.

create_scaffold() {
    mkdir -p "$1/agents" ~/.cache
    # Symlinks to the shared build cache avoid compiling the standard library for each base.
    cp -Rs "$(dirname "$0")/go-build" ~/.cache/
    # Linking dominates each rebuild, and is faster without symbols and DWARF.
    go env -w GOFLAGS=-ldflags=-s
    cd "$1" || exit
    printf 'module %s\n\ngo 1.24\n' "${2#--module=}" >go.mod
    echo 'See AGENTS.md.' >CLAUDE.md
    echo 'The framework is described in agents/.' >AGENTS.md
    echo 'Develop under `gofastr dev`, which rebuilds on each save.' >agents/framework.md
    cat >main.go <<'GO'
package main

import (
	"log"
	"net/http"
	"os"
)

func page(path, html string) {
	http.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) { w.Write([]byte(html)) })
}

func main() {
	page("/{$}", `<h1>Welcome</h1>`)
	log.Fatal(http.ListenAndServe(os.Getenv("PORT"), nil))
}
GO
}

# Use $! directly: a signal could arrive before the PID was assigned to a variable.
stop_server() {
    [ -z "$!" ] || { kill $! && wait $!; } 2>/dev/null
}

run_dev_loop() {
    address=localhost:8080 built='' binary=${TMPDIR:-/tmp}/gofastr-dev-server-$$
    while [ $# -gt 0 ]; do
        case $1 in
            --addr) address=$2 ;;
            -p) address=localhost:$2 ;;
            -h | --help) echo 'gofastr dev [--addr A | -p N]' && exit ;;
        esac
        shift
    done
    trap 'stop_server; exit' INT TERM
    while :; do
        sources=$(cat ./*.go | cksum)
        if [ "$sources" != "$built" ]; then
            built=$sources
            stop_server
            if go build -o "$binary" .; then
                GOFASTR_DEV=1 PORT=$address "$binary" &
            fi
        fi
        sleep 0.1
    done
}

case $1 in
    init) create_scaffold "$2" "$3" ;;
    dev) run_dev_loop "$@" ;;
    *) echo 'gofastr init | dev | docs' ;;
esac
