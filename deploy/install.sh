#!/bin/sh
# Install evalfleet and its systemd units on Debian 12+ or Ubuntu 24.04+, without starting them.
#
#   sudo deploy/install.sh [SOURCE]     SOURCE is a wheel or a git+https:// URL; by default, this checkout
#
# IMAGES=yes adds what tasks with an image need, which relaxes the worker's unit.
set -eu
script_directory=$(cd "$(dirname "$0")" && pwd)
source=${1:-$script_directory/..}
umask 022

export DEBIAN_FRONTEND=noninteractive
apt-get update -q || { sleep 30 && apt-get update -q; } # at first boot, the daily update may hold the lock
apt-get install -qy -o DPkg::Lock::Timeout=600 --no-install-recommends bubblewrap ca-certificates curl git python3-venv
# Under /usr, which the service user and its sandboxes can read.
python_prefix=/usr/local/lib/evalfleet-python
"$script_directory/install_python.sh" "$python_prefix"
# A virtual environment keeps its links to the Python that created it, so one from another Python is replaced.
if [ "$(realpath -m /opt/evalfleet/bin/python)" != "$(realpath "$python_prefix/bin/python3.15")" ]; then
    "$python_prefix/bin/python3.15" -m venv --clear /opt/evalfleet
fi
pip_install() { /opt/evalfleet/bin/pip install --quiet --no-cache-dir "$@"; }
constraints_file=/opt/evalfleet/locked.txt
: >"$constraints_file"
if [ $# -eq 0 ]; then # pin dependencies, so that workers installed at different times grade identically
    pip_install uv
    /opt/evalfleet/bin/uv export --project "$source" --frozen --no-dev --no-emit-project --no-hashes >"$constraints_file"
fi
pip_install --force-reinstall --constraint "$constraints_file" "$source"

id evalfleet >/dev/null 2>&1 || useradd --system --home-dir /var/lib/evalfleet --shell /usr/sbin/nologin evalfleet
install -d -m 700 -o evalfleet -g evalfleet /var/lib/evalfleet
install -d -m 700 /etc/evalfleet
touch /etc/evalfleet/settings.env
install -m 644 "$script_directory"/systemd/*.service /etc/systemd/system/
install -D -m 644 "$script_directory/needrestart/evalfleet.conf" /etc/needrestart/conf.d/evalfleet.conf
echo 'Unattended-Upgrade::Automatic-Reboot "false";' >/etc/apt/apt.conf.d/99evalfleet-no-reboot
install -m 755 "$script_directory/aws/watch-spot.sh" /opt/evalfleet/bin/

images_drop_in=/etc/systemd/system/evalfleet-worker.service.d/images.conf
if [ "${IMAGES:-no}" != yes ]; then
    rm -f "$images_drop_in"
else
    apt-get install -qy -o DPkg::Lock::Timeout=600 --no-install-recommends buildah libseccomp2 uidmap
    touch /etc/subuid /etc/subgid
    if ! grep -q '^evalfleet:' /etc/subuid; then # useradd gives a system user no range
        first_id=$(cat /etc/subuid /etc/subgid | awk -F: '$2 + $3 > end { end = $2 + $3 } END { printf "%.0f", end }' end=100000)
        range=$first_id-$((first_id + 65535))
        usermod --add-subuids "$range" --add-subgids "$range" evalfleet
    fi
    install -D -m 644 "$script_directory/systemd/images.conf" "$images_drop_in"
    if [ -e /etc/apparmor.d/abi/4.0 ]; then
        install -m 644 "$script_directory/apparmor/evalfleet" /etc/apparmor.d/evalfleet
        apparmor_parser --replace /etc/apparmor.d/evalfleet || true # `doctor` below reports the consequence
    fi
fi

check_sandbox() {
    runuser -u evalfleet -- env -i -C /var/lib/evalfleet HOME=/var/lib/evalfleet PATH=/usr/local/bin:/usr/bin:/bin \
        EVALFLEET_SANDBOX=bubblewrap /opt/evalfleet/bin/evalfleet doctor
}

# Install the profile only if the check fails, since some releases ship their own for bwrap.
if ! check_sandbox >/dev/null && [ -e /etc/apparmor.d/abi/4.0 ]; then
    install -m 644 "$script_directory/apparmor/bwrap" /etc/apparmor.d/bwrap
    apparmor_parser --replace /etc/apparmor.d/bwrap || true # the next check reports any remaining failure
fi
if ! check_sandbox; then
    echo "ERROR: bubblewrap is not working on this machine, so it cannot be an evalfleet worker." >&2
    exit 1
fi
