defaults:
  timeout: 2m
