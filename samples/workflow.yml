# A GitHub Actions workflow that guards a model. Copy it to .github/workflows/, and set the two variables below.
# Budgets go under [tool.tc] in the repository's pyproject.toml.
name: model
on: pull_request

env:
  MODEL: model.py # the source for `tc build`
  TC: ./head/vendor/tc # where pip finds tc: a folder, a wheel or git+URL

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: { path: head }
      - uses: actions/checkout@v7
        with: { path: base, ref: "${{ github.event.pull_request.base.sha }}" }
      - uses: actions/setup-python@v7
        with: { python-version: "3.12" }
      - name: Install
        run: pip install "$TC"
      - name: Build and profile both versions
        run: |
          for side in base head; do
            tc build "$side/$MODEL" -o "built/$side.tc" --arch avx2 --source-root "$side"
            tc run "built/$side.tc" --save "built/$side.json" --top 10
          done
      - name: Compare with eager PyTorch
        run: tc verify "head/$MODEL" built/head.tc
      - uses: actions/upload-artifact@v7
        with: { name: built, path: built }

  # Needs no PyTorch, and runs none of the artifacts' code.
  gate:
    needs: build
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: { path: head }
      - uses: actions/download-artifact@v8
        with: { name: built, path: built }
      - uses: actions/setup-python@v7
        with: { python-version: "3.12" }
      - name: Install
        run: pip install --no-deps "$TC" && pip install click rich msgspec orjson numpy zlib-ng
      - name: Show what changed
        run: tc diff built/base.tc built/head.tc --profiles built/base.json built/head.json --markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Enforce the budgets
        working-directory: head
        run: |
          tc check ../built/head.tc --baseline ../built/base.tc --max-growth 5 \
            --profiles ../built/base.json ../built/head.json --max-slowdown 10 --markdown | tee -a "$GITHUB_STEP_SUMMARY"
