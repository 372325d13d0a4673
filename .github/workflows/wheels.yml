# Builds the sdist, and the wheels from it. A tag such as v0.1.0 also attaches them to a release.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
        env:
          FUSED_NORM_NO_CUDA: "1" # nothing is compiled, so nvcc need not be fetched
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/fused_norm-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cuda: "12.8", local: cu12 } # the first CUDA that knows sm_100 and sm_120
          - { cuda: "13.0", local: cu13 }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v7
        with:
          name: sdist
          path: dist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash scripts/install_nvcc.sh ${{ matrix.cuda }} "$RUNNER_TEMP/cuda"
      - run: pip install "cibuildwheel==4.4.*" auditwheel
      # One container builds for every Python in one folder, so the kernels are compiled once.
      - name: Build and test the wheels
        run: cibuildwheel --output-dir wheelhouse dist/*.tar.gz
        env:
          # This image has GCC 14. nvcc 12.8 rejects a later one, which cibuildwheel's default image may move to.
          CIBW_MANYLINUX_X86_64_IMAGE: quay.io/pypa/manylinux_2_28_x86_64:2025.11.09-2
          CUDA_HOME: /host${{ runner.temp }}/cuda # the container sees the runner's files under /host
          FUSED_NORM_LOCAL_VERSION: ${{ matrix.local }}
      - run: python scripts/check_wheel.py wheelhouse/*.whl
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.local }}
          path: wheelhouse/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - name: Attach the files to the release
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          gh release upload --clobber "$GITHUB_REF_NAME" dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
