# An example that has not been tried on GitHub. docs/ci.md shows its use.
name: Set up uroce
description: Builds uroce, a software RDMA NIC, and puts it on the PATH
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        make -C "$GITHUB_ACTION_PATH/../.." BUILD="$RUNNER_TEMP/uroce"
        echo "$RUNNER_TEMP/uroce/bin" >>"$GITHUB_PATH"
