# Does an agent in a fresh GoFastr app find `gofastr dev` and work under it? See docs/dev-loop.md.
name: dev-loop

# The build under test is the `gofastr` on PATH. To ship a checkout with the run instead, build it and add:
#
# defaults:
#   include:
#     - {from: ~/gofastr/dist/gofastr, on_path: true}
#     - {from: ~/gofastr, as: framework}
