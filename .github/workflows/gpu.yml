# Builds, tests and benchmarks on a real GPU. The runner needs an NVIDIA driver, nvcc and g++.
name: GPU

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of a runner with an NVIDIA GPU
        default: gpu
      torch:
        description: The torch to install, which must suit the runner's driver
        default: torch

permissions:
  contents: read

jobs:
  gpu:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install what the script needs, since it uses no network
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$TORCH" numpy setuptools pybind11 ninja pytest hypothesis
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps liger-kernel nvidia-cudnn-frontend  # peers for the benchmark
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"
        env:
          TORCH: ${{ inputs.torch }}
      - run: sh scripts/gpu_check.sh "$RUNNER_TEMP/results" --time-factor 4  # 36 minutes at most
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
