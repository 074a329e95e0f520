# Checks that a suite's graders pass its solutions and fail its shortcuts. It needs no model and no secret.
# Copy to .github/workflows/, and set the paths and the two values under `env`.
name: Calibrate evals

on:
  pull_request:
    paths: ["evals/**", ".github/workflows/calibrate.yml"]
  push:
    branches: [main]
    paths: ["evals/**", ".github/workflows/calibrate.yml"]
  schedule:
    - cron: "17 4 * * 1" # Dependencies drift even when the suite does not.

permissions:
  contents: read

env:
  SUITE: evals
  # The pip requirement: a wheel in the repository, or a git URL with a commit.
  PACKAGE: ${{ vars.EVALFLEET_PACKAGE }}

jobs:
  calibrate:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/setup-node@v7 # Add any other toolchains that the tasks require.
        with:
          node-version: 26
          package-manager-cache: false
      - name: Install bubblewrap
        run: |
          sudo apt-get update && sudo apt-get install --yes bubblewrap
          # Ubuntu 24.04 denies user namespaces to programs that have no AppArmor profile.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install evalfleet
        run: python -m pip install "${PACKAGE:?set the repository variable EVALFLEET_PACKAGE}"
      - name: Calibrate
        run: evalfleet calibrate "$SUITE"
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: calibration
          path: evalfleet-results
