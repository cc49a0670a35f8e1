name: tests
on: [push, pull_request]
jobs:
  tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      - run: pytest -n 2 --torchguard-json=reports/torchguard.json --torchguard-html=reports/torchguard.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: torchguard
          path: reports/
