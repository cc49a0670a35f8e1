name: tests
on: [push, pull_request]
jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        storage: [memory, disk]
        shard: [1, 2]
    runs-on: ${{ matrix.os }}
    env:
      STORAGE: ${{ matrix.storage }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      # A leak does not fail this job. The merge gives the verdict.
      - run: pytest --splits=2 --group=${{ matrix.shard }} --torchguard-report-only --torchguard-json=reports/${{ matrix.os }}-${{ matrix.storage }}-${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.os }}-${{ matrix.storage }}-${{ matrix.shard }}
          path: reports/

  leaks:
    needs: tests
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements-merge.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          merge-multiple: true
          path: reports/
      - run: torchguard merge "reports/*.json" --baseline=torchguard-baseline.txt --strict --json=leaks/all.json --html=leaks/all.html
      # If that failed, and every job has passed, offer the baseline with which it would pass.
      - run: torchguard merge "reports/*.json" --baseline=torchguard-baseline.txt --update-baseline
        if: failure() && needs.tests.result == 'success'
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: leaks
          path: |
            leaks/
            torchguard-baseline.txt
