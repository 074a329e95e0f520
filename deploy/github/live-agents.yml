# Runs a live agent, which costs money, so it is only triggered manually. Copy to .github/workflows/.
# Create an environment named `agent-evals` with required reviewers, and keep the agents' keys there as its secrets.
# Inputs reach the shell only as variables, so that none can be run as code.
name: Live agent evals

on:
  workflow_dispatch:
    inputs:
      agent:
        description: Agent
        type: choice
        options: [claude, codex, gemini]
      version:
        description: Exact version of the agent's CLI, such as 1.2.3
        required: true
      model:
        description: Model (empty for the agent's default)
      suites:
        description: Suite directories, comma-separated
        default: evals
        required: true
      ablations:
        description: Ablations, comma-separated
        default: full
        required: true
      trials:
        description: Trials of each task
        default: "5"
        required: true

permissions:
  contents: read

concurrency: live-agent-evals

env:
  AGENT: ${{ inputs.agent }}
  # The pip requirement: a wheel in the repository, or a git URL with a commit.
  PACKAGE: ${{ vars.EVALFLEET_PACKAGE }}

jobs:
  evaluate:
    runs-on: ubuntu-24.04
    environment: agent-evals
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/setup-node@v7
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
      - name: Install the agent
        env:
          VERSION: ${{ inputs.version }}
        run: |
          # npm would also accept a URL or another package's name here.
          if [[ ! $VERSION =~ ^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?$ ]]; then
            echo "version must be exact, such as 1.2.3" >&2
            exit 2
          fi
          case "$AGENT" in
            claude) package=@anthropic-ai/claude-code ;;
            codex) package=@openai/codex ;;
            gemini) package=@google/gemini-cli ;;
          esac
          npm install --global "$package@$VERSION"
      - name: Run the suites
        timeout-minutes: 280 # Leaves time to upload the results.
        env:
          MODEL: ${{ inputs.model }}
          SUITES: ${{ inputs.suites }}
          ABLATIONS: ${{ inputs.ablations }}
          TRIALS: ${{ inputs.trials }}
          ANTHROPIC_API_KEY: ${{ inputs.agent == 'claude' && secrets.ANTHROPIC_API_KEY || '' }}
          OPENAI_API_KEY: ${{ inputs.agent == 'codex' && secrets.OPENAI_API_KEY || '' }}
          GEMINI_API_KEY: ${{ inputs.agent == 'gemini' && secrets.GEMINI_API_KEY || '' }}
        run: |
          IFS=', ' read -ra suites <<< "$SUITES"
          worst=0
          for suite in "${suites[@]:?name at least one suite}"; do
            code=0
            evalfleet run --agent "$AGENT" ${MODEL:+--model "$MODEL"} --ablation "$ABLATIONS" \
              --trials "$TRIALS" -- "$suite" || code=$?
            worst=$((code > worst ? code : worst))
          done
          exit "$worst"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: evalfleet-results
          path: evalfleet-results
