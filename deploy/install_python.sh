#!/bin/sh
# Install conda-forge's Python 3.15 in DIRECTORY, for distributions that lack it. Needs python3-venv.
#
#   deploy/install_python.sh DIRECTORY
set -eu
prefix=${1:?give the directory to install Python in}
umask 022
if [ -e "$prefix/.complete" ]; then # running workers use it
    exit 0
fi

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
python3 -m venv "$temp_directory/venv"
"$temp_directory/venv/bin/pip" install --quiet --no-cache-dir py-rattler==0.30.2
RATTLER_CACHE_DIR="$temp_directory/cache" "$temp_directory/venv/bin/python" \
    "$(dirname "$0")/../scripts/conda_install.py" python=3.15 "$prefix"
# Use the system's certificate authorities, which include private ones and receive updates.
ln -sf /etc/ssl/certs/ca-certificates.crt "$prefix/ssl/cert.pem"
chmod -R a+rX,go-w "$prefix"
touch "$prefix/.complete"
