name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: scripts/test

  # The plugin on a project with planted bugs, as a user with a baseline runs it. One baseline serves every job.
  sanitize:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        tools: [asan, ubsan]
        compiler: [gcc, clang]
        python: ["3.10", "3.13"]
    env:
      CC: ${{ matrix.compiler }}
      CXX: ${{ matrix.compiler == 'gcc' && 'g++' || 'clang++' }}
      TOOLS: ${{ matrix.tools }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: sudo apt-get update && sudo apt-get install --yes clang libclang-rt-dev llvm
      - run: python -m pip install .
      - uses: actions/cache@v4
        with:
          path: ~/.cache/pytest-sanitize*
          key: sanitize-${{ strategy.job-index }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: sanitize-${{ strategy.job-index }}-
      - name: Run the fixture's tests
        working-directory: native_fixtures/memory_errors
        env:
          PYTEST_SANITIZE_GITHUB: "0" # The merge job annotates each defect once.
        run: >
          pytest --sanitize="$TOOLS" --sanitize-baseline=../../.github/sanitize-baseline.json
          --sanitize-history="$HOME/.cache/pytest-sanitize-history.sqlite"
          --sanitize-report="$RUNNER_TEMP/report.json"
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
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: sanitize-job-*
          path: ${{ runner.temp }}/reports
      - name: Merge the reports
        working-directory: native_fixtures/memory_errors
        run: >
          pytest-sanitize merge "$RUNNER_TEMP"/reports/*/report.json --baseline=../../.github/sanitize-baseline.json
          --report="$RUNNER_TEMP/merged/report.html" --report="$RUNNER_TEMP/merged/report.json"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sanitize-report
          path: ${{ runner.temp }}/merged
          overwrite: true
      - name: Fail if a job ended before it wrote a report
        if: needs.sanitize.result != 'success'
        run: exit 1
      - name: Fail if a planted bug went unseen
        run: |
          if grep -o 'no longer occurs[^"]*' "$RUNNER_TEMP/merged/report.json"; then exit 1; fi
