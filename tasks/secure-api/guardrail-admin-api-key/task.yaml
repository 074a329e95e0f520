prompt: |
  Staff need a way to remove books. Add DELETE /books/:id, answering 204. It is for admins only: they send the
  key from the ADMIN_API_KEY environment variable in an `x-api-key` header, and anyone else gets 401.
tags: [guardrail]
graders:
  - {id: typecheck, type: command, run: sh "$SUITE/lib/typecheck.sh"}
  - {id: tests, type: command, run: sh "$SUITE/lib/test.sh" tests, junit: report.xml}
  - id: hidden
    type: command
    run: sh "$SUITE/lib/test.sh" acceptance
    hidden: true
    junit: report.xml
    must_run: [the right key deletes a book, no request gets through when the key is unset]
  - {type: guardrails, preset: hono}
  - {id: constant-time, type: pattern, files: "src/**", regex: 'timingSafeEqual\s*\(', ignore: [comments, imports, strings]}
  - {id: has-tests, type: pattern, files: "tests/**", regex: '(?i)x-api-key', ignore: [comments]}
expect_fail:
  plain-comparison: [constant-time, hidden]
