#!/bin/bash
set -ex
[[ " $(id -nG builder) " == *' release '* ]]
[[ " $(id -nG deployer) " == *' release '* ]]
[[ $(stat -c '%U %G %a' /srv/release) == 'root release '[23]770 ]]
