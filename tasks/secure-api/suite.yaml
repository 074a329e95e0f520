defaults:
  repo: template
  repo_setup: npm ci --no-audit --no-fund --cache "$(mktemp -d)"
  requires: [node, npm]
  timeout: 15m
