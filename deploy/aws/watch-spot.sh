#!/bin/sh
# On EC2's two-minute spot interruption notice, drain the worker for 90 seconds, then requeue its trials.
set -eu
metadata=${AWS_EC2_METADATA_SERVICE_ENDPOINT:?}/latest

request_metadata() {
    curl --silent --fail --noproxy '*' --max-time 2 "$@"
}

has_interruption_notice() {
    token=$(request_metadata --request PUT --header 'X-aws-ec2-metadata-token-ttl-seconds: 10' "$metadata/api/token") &&
        printf 'X-aws-ec2-metadata-token: %s\n' "$token" |
        request_metadata --header @- "$metadata/meta-data/spot/instance-action"
}

until has_interruption_notice; do
    sleep 5
done
systemctl stop --no-block evalfleet-worker
sleep 90
# This fails if the worker has already drained.
systemctl kill --kill-whom=main --signal=TERM evalfleet-worker || true
