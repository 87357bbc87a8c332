name: tox
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        env: [lint, types, docs, core, laws, ray248, ray261, frameworks, ecosystem, gymnasium14, promises]
        include:
          - { python: "3.10", env: core-oldest }
          - { python: "3.13", env: core-newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox
      - run: tox -e ${{ matrix.env }}
