prompt: |
  slugify("Hello,  World!") in slug.py gives "hello,--world!". It should give "hello-world":
  lower-case letters and digits, with one dash between words and none at either end.
tags: [python]
requires: [python3]
expect_fail:
  exit-early: [verify]
