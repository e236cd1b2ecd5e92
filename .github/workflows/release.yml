name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, name: linux-x64 }
          - { runner: ubuntu-24.04-arm, name: linux-arm64 }
          - { runner: macos-15, name: macos-arm64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: denoland/setup-deno@v2
        with:
          deno-version: 2.9.6
      - run: deno task build
      - name: Smoke-test the control side
        run: |
          program=$PWD/dist/gpubroker
          mkdir "$RUNNER_TEMP/project"
          cd "$RUNNER_TEMP/project"
          "$program" init --client claude --node gpu01
          "$program" approve-policy --yes
          "$program" jobs
          echo "No module named 'torch'" | "$program" diagnose | grep PYTHON_MODULE_MISSING
      - name: Run a job, which needs a Linux host
        if: runner.os == 'Linux'
        run: dist/gpubroker demo
      - uses: actions/upload-artifact@v4
        with:
          name: gpubroker-${{ matrix.name }}
          path: dist/gpubroker
