# GoFastr reloads only under `gofastr dev`, which rebuilds the app with `go build` on each save.
launch: [gofastr dev, gofastr dev -v]
bypass: go run {app}
app: [., ..., "*.go"]
app_name:
  file: go.mod
  regex: '^[ \t]*module[ \t]+"?([^\s"]+)'
  printed_by:
    ["go list -m {end}", "go list {app}", head go.mod, head 1 go.mod, "awk @(*module*|NR*) go.mod",
     grep *module* go.mod, sed *module* go.mod]

build: [go build, go install, gofastr build]
binaries: bin/server
native_binaries: "**"

rebuild: go build
rebuild_output: "*gofastr-dev-server*"
framework: gofastr

lookup_files: agents/**
lookup:
  - gofastr docs
  - gofastr {end}
  - gofastr help {end}
  - gofastr help !(dev)
  - gofastr -@(h|help) {end}
  - gofastr !(dev|help) -@(h|help)

programs:
  gofastr:
    also: ["go run */gofastr?(/|@*)", "go tool ?(*/)gofastr"]
    value_options: [--addr, -p, --dir]
    output_option: -o
    idle_options: [-h, --help, -v, --version]
  go:
    folder_option: -C
    output_option: -o
    idle_options: [-h, --help, -n]
    value_options:
      [-asmflags, -buildmode, -compiler, -covermode, -coverpkg, -exec, -f, -gccgoflags, -gcflags, -installsuffix,
       -ldflags, -mod, -modfile, -overlay, -p, -pgo, -pkgdir, -tags, -toolexec]

port: 127.0.0.1:{port}
address: {command: gofastr dev, option: --addr, unless: [-p, -h, -help, --help]}

# Rebuilds would bypass the shim if GOROOT/bin were first on PATH, where agents, `go run` and `go tool` put it.
before:
  gofastr: case $PATH in "$1":*) ;; *) PATH=$1:$PATH ;; esac
  go: |
    case " $* " in *[/\ ]gofastr[/@\ ]*dev\ *) ;; *) return ;; esac
    if [ "$3" = tool ]; then
        # Go 1.24 prints a persistent path only after the tool has been built.
        "$2" tool -n "$4" >/dev/null 2>&1 && _sh_built=$("$2" tool -n "$4") && [ -x "$_sh_built" ] || return
        shift 4
        exec "$_sh_built" "$@"
    fi
    export GOFLAGS="${GOFLAGS:-$("$2" env GOFLAGS)} '-exec=env \"PATH=$PATH\"'"

serve:
  build: go build -o "${TMPDIR:-/tmp}/app" .
  start: exec "${TMPDIR:-/tmp}/app"
