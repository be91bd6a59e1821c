name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash .ci/run
  demo:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install .
      - run: wmmd demo
      # The demo grows no trees. This does, after torch has run, and then opens its own output.
      - run: |
          python -c "from wmmd.datasets import patient_table; patient_table().to_csv('patients.csv', index=False)"
          wmmd fit patients.csv --label diagnosis --aux clinic --out model
          wmmd fit patients.csv --label diagnosis --aux clinic --out model --overwrite
          wmmd predict model patients.csv --out predictions.csv
