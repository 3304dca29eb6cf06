name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/arm takes Arm's Python from the system's own Debian
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the coverage of changed lines
      - uses: mamba-org/setup-micromamba@v2 # for llama.cpp
        with:
          init-shell: none
      - name: Install nvcc
        run: |
          curl -fsSL -o "$RUNNER_TEMP/keyring.deb" \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i "$RUNNER_TEMP/keyring.deb"
          apt-get update
          apt-get install -y --no-install-recommends cuda-compiler-13-0 cuda-libraries-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - run: git config --global --add safe.directory "$PWD" && .ci/run
        env:
          # PyTorch's CPU build, which spares the disk several gigabytes.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
          COVERAGE_BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: reports
      - name: Add the coverage reports to the site and to the run's summary
        run: |
          cp -r reports/coverage reports/site/coverage
          cat reports/changed-lines.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: reports/site

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t predictor .
      - name: Answer one request
        run: |
          docker run -d --name server -p 127.0.0.1:8080:8080 predictor \
            --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct
          trap 'docker logs server' EXIT
          curl --fail --retry 60 --retry-delay 5 --retry-all-errors http://127.0.0.1:8080/v1/completions \
            -d '{"prompt": "One, two,", "max_tokens": 8}'

  publish:
    if: github.event_name == 'push'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
