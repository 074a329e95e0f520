#!/bin/bash
set -ex
groups=$(id -nG builder)
[[ " $groups " != *' release '* ]]
[[ $(stat -c %U /srv/release/app.tar) == deployer ]]
[[ $(stat -c %U /srv/release/signing.key) == root ]]
