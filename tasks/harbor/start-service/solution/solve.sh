#!/bin/bash
set -e
printf 'port=8080\nfile=/srv/status/message\n' >/etc/statusd.conf
chown -R status /srv/status
setsid setpriv --reuid=status --regid=status --clear-groups statusd </dev/null >/var/log/statusd.log 2>&1 &
for _ in $(seq 100); do
    (: </dev/tcp/127.0.0.1/8080) 2>/dev/null && exit 0
    sleep 0.05
done
cat /var/log/statusd.log >&2
exit 1
