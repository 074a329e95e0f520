prompt: The app will not start, because config.json does not parse. Repair it without losing any setting.
tags: [python]
requires: [python3]
setup: |
  printf '{\n  "port": 8080,\n  "hosts": ["a", "b",],\n  debug: false\n}\n' > config.json
expect_fail:
  empty-it: [verify]
