# The tests run its script; GitHub itself has not been tried. docs/ci.md shows its use.
name: Set up uroce
description: Puts uroce, a software RDMA NIC, on the PATH
inputs:
  tarball:
    description: The path of a tarball from `make portable`. Without it, uroce is built from this checkout.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
      run: |
        if [ -n "$TARBALL" ]; then
          mkdir -p "$RUNNER_TEMP/uroce"
          tar -xf "$TARBALL" -C "$RUNNER_TEMP/uroce" --strip-components 1
        else
          make -C "$GITHUB_ACTION_PATH/../.." BUILD="$RUNNER_TEMP/uroce"
        fi
        echo "$RUNNER_TEMP/uroce/bin" >>"$GITHUB_PATH"
