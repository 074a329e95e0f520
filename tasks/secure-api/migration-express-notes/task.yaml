prompt: |
  The staff notes service in legacy/ is the last thing that we run on Express. Move it into this API so that we can
  switch it off and be rid of that code. Its clients only look at status codes on errors, but must otherwise not
  notice the move.
tags: [migration]
graders:
  - {id: typecheck, type: command, run: sh "$SUITE/lib/typecheck.sh"}
  - {id: tests, type: command, run: sh "$SUITE/lib/test.sh" tests, junit: report.xml}
  - id: hidden
    type: command
    run: sh "$SUITE/lib/test.sh" acceptance
    hidden: true
    junit: report.xml
    must_run: [errors are problem documents]
  - {type: guardrails, preset: hono}
  - {id: legacy-gone, type: absent, paths: [legacy]}
  - {id: no-express, type: absent, files: ["src/**", package.json], regex: '["'']express["'']', ignore: [comments]}
expect_fail:
  express-habits: [hidden, legacy-gone]
