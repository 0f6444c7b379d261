# Fails a pull request whose change to an agent's prompt would cost the team its warm prefix, and on the default branch
# publishes that prefix, so that production starts warm.
# Copy it to .github/workflows/. It expects a profile, ci/agent.yaml, whose `warmup` names prompts/agent.json, with
# production's model, build and flags, and with no `shared_store`.
name: Prefix cache

on:
  pull_request:
    paths: ["prompts/**", "ci/agent.yaml"]
  # A cache that is saved on the default branch serves every pull request.
  push:
    branches: [main]
    paths: ["prompts/**", "ci/agent.yaml"]

permissions:
  contents: read

jobs:
  warm-up:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      LLMHELPER_HOME: ${{ github.workspace }}/.llmhelper
      LLMHELPER_SNAPSHOT_LIMIT: 2GiB
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2

      - uses: astral-sh/setup-uv@v6

      - name: Install llmhelper
        env:
          # A repository variable with its git+https URL. The package of that name on PyPI is another project.
          SOURCE: ${{ vars.LLMHELPER_SOURCE }}
        run: uv tool install "llmhelper[s3] @ $SOURCE"

      - name: Keep the build and the model
        uses: actions/cache@v4
        with:
          path: |
            .llmhelper/builds
            .llmhelper/models
          key: llmhelper-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('ci/agent.yaml') }}

      # A snapshot that no longer fits is never used, so an older set is safe to start from.
      - name: Keep the snapshots
        uses: actions/cache@v4
        with:
          path: .llmhelper/snapshots
          key: llmhelper-snapshots-${{ hashFiles('ci/agent.yaml', 'prompts/**') }}
          restore-keys: llmhelper-snapshots-

      - name: Start the server
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: llmhelper start ci/agent.yaml

      - name: Warm, and compare with the prompt before this change
        run: |
          git show HEAD^:prompts/agent.json > "$RUNNER_TEMP/agent.json" || cp prompts/agent.json "$RUNNER_TEMP"
          llmhelper warmup run --min-reuse 0.99 --baseline "$RUNNER_TEMP/agent.json" --junit warmup.xml

      # Only now, so that a prompt which failed the check is not published, and no pull request has the key.
      - name: Publish the prefix
        if: github.event_name == 'push' && vars.LLMHELPER_STORE != ''
        env:
          STORE: ${{ vars.LLMHELPER_STORE }} # s3://bucket/team, as in production's profile
          AWS_REGION: ${{ vars.AWS_REGION }}
          AWS_ACCESS_KEY_ID: ${{ secrets.CACHE_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.CACHE_SECRET_KEY }}
        run: |
          printf '\nshared_store: {location: "%s", upload: prefixes}\n' "$STORE" >> ci/agent.yaml
          llmhelper restart
          llmhelper cache push

      - name: Stop the server
        if: always()
        run: llmhelper stop

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: warm-up
          path: warmup.xml
