# Stock stacks over uroce. GENERATION says whose builds: debian, or latest for conda-forge's in BUILD_DIR/latest.
# Every test has network namespaces of its own, and ends by counting the bytes that went through the device.
# shellcheck disable=SC2034 # The tests use these variables.

bats_require_minimum_version 1.5.0

ROOT=$(realpath "$BATS_TEST_DIRNAME/../..")
MIB=$((1024 * 1024))
export PATH=$BUILD_DIR/bin:$ROOT/scripts:$BATS_TEST_DIRNAME:$PATH:/usr/sbin:/sbin

# The folder that has this generation's UCX, libfabric and rdma-core.
PREFIX=/usr
if [ "$GENERATION" = latest ]; then PREFIX=$BUILD_DIR/latest/openmpi; fi

# docs/compatibility.md says why. A UCX that lacks the setting would warn of it.
if [[ $("$PREFIX/bin/ucx_info" -c) == *UCX_FENCE_MODE* ]]; then export UCX_FENCE_MODE=weak; fi

# For the rest of the test: what --strict rightly finds in UCX. docs/races.md and docs/compatibility.md say what that is.
avoid_ucx_findings() {
  export UCX_UD_VERBS_TX_MIN_INLINE=128
  if [[ $("$PREFIX/bin/ucx_info" -v) == *"version: 1.18."* ]]; then
    export UROCE_SUPPRESSIONS=$BATS_TEST_DIRNAME/ucx-1.18.supp
  fi
}

setup() {
  cd "$BATS_TEST_TMPDIR" || return
}

limited() {
  timeout --kill-after 5 "${SECONDS_ALLOWED:-180}" "$@" </dev/null 3>&-
}

alone() {
  limited two-hosts env -u HOST_B "$@"
}

# expect_counted EXPRESSION LEAST: of the counters, summed over the reports that reporting-uroce has left here.
expect_counted() {
  local total
  total=$(jq -s "map(.counters | $1) | add" report.*.json)
  if ! [ "$total" -ge "$2" ]; then
    echo "$1 is $total, and should be at least $2"
    return 1
  fi
}

expect_bytes() {
  expect_counted ".bytes_sent + .bytes_fetched" "$1"
}

# For the rest of the test. Its commands then have to allow the older rules of --strict, which stock programs break.
look_for_races() {
  export UROCE_CHAOS=1 UROCE_STRICT=1 UROCE_SEED=1
  export UROCE_ALLOW=leak,receives-overlap,cq-at-risk,memory-in-use,peer-absent,no-answer
}

# Explanations in FILE... fail the test, but for warnings and the rules that EXCUSED names.
expect_no_errors() {
  ! grep -h "^uroce: error" "$@" | grep -Ev "\[(${EXCUSED:-})\]"
}

# pair HOSTS SERVER CLIENT: two shell commands on 1 or 2 hosts; see ../programs/cm-pair.
pair() {
  local place=(env -u HOST_B)
  [ "$1" = 1 ] || place=(env UROCE_NETDEV=net0)
  rm -f report.*.json
  if ! UROCE=reporting-uroce SERVER=192.0.2.1 limited two-hosts "${place[@]}" "$ROOT/tests/programs/cm-pair" "$2" "$3" ||
    ! expect_no_errors server.log client.log; then
    echo "failed on $1 hosts: $3"
    tail -n 30 server.log client.log
    return 1
  fi
  [ "$1" = 1 ] || expect_counted .packets_sent 1
}

# until_finished SIGNAL COMMAND...: a server for `pair` that must last until its client makes the file `finished`.
until_finished() {
  echo "${*:2} & until rm finished 2>/dev/null; do sleep 0.05; done; kill -$1 \$! && { wait || true; }"
}
