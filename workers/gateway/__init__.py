"""The model gateway, which holds the keys and stands between a sandbox and its models. docs/gateway.md explains it."""
