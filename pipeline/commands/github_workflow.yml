# Written by `modelkiln init --ci github`, and yours to edit.
#
# Neither job reaches a device. Before you push a tag, build with MODELKILN_PUSH=true and MODELKILN_SIGNING_KEY set,
# and commit toolchains.lock. In the repository's settings, give Actions these:
#   variables  MODELKILN_DESTINATION and MODELKILN_FORMAT, as `modelkiln publish` takes them
#   secrets    MODELKILN_SIGNING_KEY, and the logins below that your cache, destination and sources need
name: modelkiln

on:
  pull_request:
  push:
    tags: ["models-*"]

permissions:
  contents: read

env:
  PROJECT: %{project}  # the folder of models.yaml
  # A result is restored only under the modelkiln, Python and libraries that built it, so move these with your own.
  SOURCE: %{source}  # git+URL@COMMIT, or a checkout within this repository
  PYTHON_VERSION: %{python}
  LIBRARIES: %{libraries}

jobs:
  validate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    steps:
%{setup}
      - name: Install LLVM, which compiles for the eGPU
        run: sudo apt-get -q update && sudo apt-get -qy install --no-install-recommends libllvm19
      - name: Validate on the car's kernels
        env:
          MODELKILN_REMOTE: ""  # a pull request runs code that nobody has reviewed, so it gets no cache and no secret
        run: |
          cd "./$PROJECT"
          words=(cross=true)
          # Until the registry names a target of your own, the built-in comma device stands for it.
          target=$(python -P -c 'import yaml; print(yaml.safe_load(open("models.yaml", "rb")).get("target") or "cpu")')
          if [ "$target" = cpu ]; then words+=(target=qcom); fi
          verdict=passed
          modelkiln validate --continue "${words[@]}" || verdict=failed
          echo "Validation on the car's kernels **$verdict**. A pull request makes no release." >>"$GITHUB_STEP_SUMMARY"
          modelkiln report --markdown "${words[@]}" >>"$GITHUB_STEP_SUMMARY"
          [ "$verdict" = passed ]

  publish:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    concurrency: modelkiln-publish
    steps:
%{setup}
      - name: Restore what the device built, and publish it
        env:
          DESTINATION: ${{ vars.MODELKILN_DESTINATION }}
          FORMAT: ${{ vars.MODELKILN_FORMAT }}
          MODELKILN_PUSH: "false"
          MODELKILN_SIGNING_KEY: ${{ secrets.MODELKILN_SIGNING_KEY }}
          MODELKILN_TOKENS: ${{ secrets.MODELKILN_TOKENS }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          : "${DESTINATION:?set the variable MODELKILN_DESTINATION}" "${FORMAT:?set the variable MODELKILN_FORMAT}"
          cd "./$PROJECT"
          modelkiln
          modelkiln publish --format "$FORMAT" -- "$DESTINATION"
