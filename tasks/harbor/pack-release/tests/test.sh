#!/bin/bash
members=0 checksum=0
expected=$'site/.htaccess\nsite/css/main.css\nsite/index.html'
if mv /app/dist /tmp/copy && cd /tmp/copy; then
    diff <(echo "$expected") <(tar -tzf site.tar.gz | grep -v '/$' | LC_ALL=C sort) && members=1
    grep -q site.tar.gz SHA256SUMS && sha256sum --check SHA256SUMS && checksum=1
fi
rewards=(0 0.5 1)
echo "{\"reward\": ${rewards[members + checksum]}, \"members\": $members, \"checksum\": $checksum}" \
    >/logs/verifier/reward.json
