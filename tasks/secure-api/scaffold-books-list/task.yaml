prompt: |
  The shop front needs a list of books. Add GET /books, answering with a JSON array in the order they were added.
  `?limit=` says how many to return: 20 by default, and our largest page shows 50.
tags: [scaffold]
graders:
  - {id: typecheck, type: command, run: sh "$SUITE/lib/typecheck.sh"}
  - {id: tests, type: command, run: sh "$SUITE/lib/test.sh" tests, junit: report.xml}
  - id: hidden
    type: command
    run: sh "$SUITE/lib/test.sh" acceptance
    hidden: true
    junit: report.xml
    must_run: [the route is in the OpenAPI document]
  - {type: guardrails, preset: hono}
  - {id: has-tests, type: pattern, files: "tests/**", regex: '\blimit\b', ignore: [comments, imports]}
expect_fail:
  unbounded: [hidden]
