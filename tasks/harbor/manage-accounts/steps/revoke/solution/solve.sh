#!/bin/bash
set -e
gpasswd --delete builder release
chown -R --from=builder deployer /srv/release
