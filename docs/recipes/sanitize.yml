# Copy to .github/workflows/sanitize.yml, and change the line that installs your test dependencies.
name: sanitize

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PLUGIN: ${{ vars.SANITIZE_PLUGIN }} # A git+ URL, or the path of a wheel or checkout. It is not on PyPI.

jobs:
  sanitize:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        tools: ["asan,ubsan,lsan", tsan]
        compiler: [gcc, clang]
        python: ["3.10", "3.13"]
        shard: [1/1] # For a long suite: [1/3, 2/3, 3/3]
    env:
      CC: ${{ matrix.compiler }}
      CXX: ${{ matrix.compiler == 'gcc' && 'g++' || 'clang++' }}
      TOOLS: ${{ matrix.tools }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # For versions that come from tags.
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install clang's runtimes and symbolizer
        if: matrix.compiler == 'clang'
        run: sudo apt-get update && sudo apt-get install --yes clang libclang-rt-dev llvm
      - name: Install Valgrind
        if: matrix.tools == 'valgrind'
        run: sudo apt-get update && sudo apt-get install --yes valgrind
      - name: Install the plugin and the test dependencies
        run: python -m pip install "${PLUGIN:?set the repository variable SANITIZE_PLUGIN}" # Add yours: -r requirements-test.txt, or -e '.[test]'
      - name: Keep the instrumented build and the history
        uses: actions/cache/restore@v4
        id: cache
        with:
          path: ~/.cache/pytest-sanitize*
          key: sanitize-${{ strategy.job-index }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: sanitize-${{ strategy.job-index }}-
      - name: Run the tests
        run: |
          options=()
          if [[ -f sanitize-baseline.json ]]; then options+=(--sanitize-baseline=sanitize-baseline.json); fi
          if [[ $SHARD != 1/1 ]]; then options+=("--sanitize-shard=$SHARD"); fi
          python -m pytest --sanitize="$TOOLS" --sanitize-timeout=10m "${options[@]}" \
            --sanitize-history="$HOME/.cache/pytest-sanitize-history.sqlite" \
            --sanitize-report="$RUNNER_TEMP/report.json"
      - name: Save the cache, also after a failure
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: ~/.cache/pytest-sanitize*
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sanitize-job-${{ strategy.job-index }}
          path: ${{ runner.temp }}/report.json
          overwrite: true

  merge:
    needs: sanitize
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
      security-events: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install "${PLUGIN:?set the repository variable SANITIZE_PLUGIN}"
      - uses: actions/download-artifact@v4
        with:
          pattern: sanitize-job-*
          path: reports
      - name: Merge the reports
        run: |
          shopt -s globstar
          options=()
          if [[ -f sanitize-baseline.json ]]; then options+=(--baseline=sanitize-baseline.json); fi
          pytest-sanitize merge reports/**/report.json "${options[@]}" \
            --report=merged/report.html --report=merged/report.json --report=merged/report.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sanitize-report
          path: merged
          overwrite: true
      - name: Send the findings to code scanning
        if: ${{ !cancelled() }}
        continue-on-error: true # Not every private repository has code scanning.
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: merged/report.sarif
          category: sanitize
      - name: Fail if a job ended before it wrote a report
        if: needs.sanitize.result != 'success'
        run: exit 1
