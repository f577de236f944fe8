name: Charts on kind

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  portable-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - uses: Swatinem/rust-cache@v2
      # The tests install their own Helm with it.
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes busybox-static lua5.1
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: cargo xtask e2e --provider kind --charts
