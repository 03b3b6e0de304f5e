# Copy this to .github/workflows/kernels.yml in a repository that has a kernels.yaml, and a requirements-kernels.txt
# that pins cubinery[build] to one version or commit. docs/guides/release.md explains each step.
name: kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-kernels.txt
      # cubinery decides what is still valid, so any earlier cache of this shard is worth restoring.
      - uses: actions/cache@v5
        with:
          path: .cubinery-cache
          key: cubinery-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: cubinery-${{ matrix.shard }}-
      - run: cubinery build kernels.yaml --shard "$SHARD/$SHARDS" --cache .cubinery-cache -o "shards/shard-$SHARD"
      - run: cubinery prune --cache .cubinery-cache --unused-days 14 --max-size 1GB
      - uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.shard }}
          path: shards
          overwrite: true

  package:
    needs: build
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-kernels.txt
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - run: cubinery merge shards/* -o artifacts
      # To ship only what has run on a GPU, commit the verified.json that `cubinery verify` writes there,
      # and add: --require-verified verified.json
      - run: cubinery wheel artifacts -o dist --split-by-arch --max-size 100MB
      - uses: actions/upload-artifact@v7
        with:
          name: wheels
          path: dist
          overwrite: true
