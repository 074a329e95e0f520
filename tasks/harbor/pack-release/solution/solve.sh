#!/bin/bash
set -e
mkdir dist
tar --exclude='*~' -czf dist/site.tar.gz site
cd dist
sha256sum site.tar.gz >SHA256SUMS
