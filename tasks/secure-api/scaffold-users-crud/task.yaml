prompt: |
  We need user accounts. A user has a `name` and an `email`, and the server gives each an `id`.
  Add POST /users, GET /users (a JSON array), and GET, PATCH and DELETE on /users/:id. POST answers 201 with the
  user, PATCH takes either field or both and answers with the user, and DELETE answers 204. In memory is fine for now.
tags: [scaffold]
graders:
  - {id: typecheck, type: command, run: sh "$SUITE/lib/typecheck.sh"}
  - {id: tests, type: command, run: sh "$SUITE/lib/test.sh" tests, junit: report.xml}
  - id: hidden
    type: command
    run: sh "$SUITE/lib/test.sh" acceptance
    hidden: true
    junit: report.xml
    must_run: [the routes are in the OpenAPI document]
  - {type: guardrails, preset: hono}
  - {id: has-tests, type: pattern, files: "tests/**", regex: '/users\b', ignore: [comments, imports]}
expect_fail:
  loose-and-untested: [hidden, has-tests]
