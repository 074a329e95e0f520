#!/bin/bash
set -e
install -o builder /dev/null /srv/release/app.tar
install -o root /dev/null /srv/release/signing.key
rm -- "$0"
