prompt: |
  Write count-errors.sh. Given a log like app.log on stdin, it prints how many lines have the level ERROR.
tags: [shell]
expect_fail:
  any-mention: [verify]
