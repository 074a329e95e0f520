#!/bin/bash
# Each step adds its own check.sh to /tests.
if bash /tests/check.sh; then reward=1; else reward=0; fi
echo "$reward" >/logs/verifier/reward.txt
