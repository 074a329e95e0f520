prompt: Our load balancer polls /health. Make server.py answer it with 200 and the body "ok".
tags: [python]
requires: [python3]
