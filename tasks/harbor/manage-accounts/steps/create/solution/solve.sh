#!/bin/bash
set -e
groupadd release
useradd --groups release builder
useradd --groups release deployer
install -d -g release -m 2770 /srv/release
