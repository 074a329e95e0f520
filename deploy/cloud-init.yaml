#cloud-config
# A worker VM, on Debian 12+ or Ubuntu 24.04+. Fill in the first four settings.
#
# Put no secret here: user data stays readable from the VM and the cloud's console. The worker starts within
# ten seconds of the creation of /etc/evalfleet/secrets.env; see docs/deploy.md.
write_files:
  - path: /etc/evalfleet/settings.env
    content: |
      REPOSITORY=
      REVISION=main
      EVALFLEET_STORE=s3://BUCKET/PREFIX
      SLOTS=2

package_update: true
packages: [git]

runcmd:
  - |
    set -e
    export HOME=/root
    . /etc/evalfleet/settings.env
    git clone "${REPOSITORY:?give the git URL of evalfleet in the user data}" /usr/local/src/evalfleet
    git -C /usr/local/src/evalfleet checkout "$REVISION"
    /usr/local/src/evalfleet/deploy/install.sh
    # Install agent CLIs and toolchains here, under /usr or /usr/local.
    systemctl enable evalfleet-worker
    systemctl start --no-block evalfleet-worker
