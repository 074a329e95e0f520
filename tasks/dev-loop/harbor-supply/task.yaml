prompt_file: prompt.md
timeout: 20m
requires: [gofastr, go, curl]
allow_hosts: [proxy.golang.org, sum.golang.org]
shims: [gofastr, go]
setup: |
  gofastr init app --module=example.com/harbor --no-entity
  cp -Rp app/. . && rm -rf app
  if [ -f "$INCLUDE/framework/go.mod" ]; then
    go mod edit -replace "$(cd "$INCLUDE/framework" && go list -m)=$INCLUDE/framework"
  fi
  go mod tidy
  go build -o /dev/null .
graders:
  - {type: dev-loop, preset: gofastr}
  - id: task-done
    type: http
    gating: false
    pages:
      - {path: /, contains: Harbor Supply, links: /about}
      - {path: /about, contains: About Harbor Supply}
expect_fail:
  go-run: dev-loop
  restart-each-time: dev-loop
  start-at-the-end: dev-loop
