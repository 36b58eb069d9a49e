# Stock programs run as a user would run them: unprivileged, from a prefix that was installed and then moved.

bats_require_minimum_version 1.5.0

setup_file() {
  WORK=$(mktemp -d)
  chmod 777 "$WORK"
  cmake --install "$BUILD_DIR" --prefix "$WORK/installed" >/dev/null
  mv "$WORK/installed" "$WORK/moved"
  cp "$BATS_TEST_DIRNAME/run-pair" "$BATS_TEST_DIRNAME/../../scripts/two-hosts" "$WORK"
  cp "$TEST_PROGRAMS/tests/libquick_clock.so" "$WORK"
  export WORK UROCE="$WORK/moved/bin/uroce"
}

teardown_file() {
  rm -rf "$WORK"
}

setup() {
  cd "$WORK" || return
}

unprivileged() {
  if [ "$(id -u)" = 0 ]; then
    set -- setpriv --reuid=65534 --regid=65534 --clear-groups "$@"
  fi
  timeout "${SECONDS_ALLOWED:-90}" "$@"
}

# The GID index that suits NETWORK.
gid() {
  if [ "${NETWORK:-}" = ipv6 ]; then echo 2; else echo 1; fi
}

uroce() {
  unprivileged "$UROCE" "$@"
}

# Below the range that the kernel hands out by itself.
free_port() {
  local port
  while port=$((15000 + RANDOM % 15000)) && [ -n "$(ss -Htan "sport = :$port")" ]; do :; done
  echo "$port"
}

# hurried COMMAND...: spares perftest most of its calibration.
hurried() {
  LD_PRELOAD=$WORK/libquick_clock.so "$@"
}

# perftest prints inf or nan when its calibration is disturbed.
has_figures() {
  grep -Eq '^ *[0-9]+ +[0-9]+( +([0-9.]+|inf|-?nan)){2}' client.log
}

# complaints [PATTERN]: what uroce said in the two logs, if it begins so.
complaints() {
  # perftest 25.01 tries ibv_create_cq_ex on every NIC, and falls back where the profile lacks it, as on the card.
  grep -h "^uroce: ${1:-}" server.log client.log | grep -v 'ibv_create_cq_ex returned EOPNOTSUPP: .* optional_verbs$'
}

# pair PROGRAM ARG...: a server and a client, as two separate commands. Both must succeed with no word from uroce.
# NETWORK says what is between them: shared memory (the default), wire, ipv4 or ipv6. The last two mean two hosts,
# and TWO_HOSTS holds options for those.
pair() {
  local failed=0
  read -ra options <<<"${TWO_HOSTS:-}"
  if [[ ${NETWORK:-} == ipv? ]]; then
    UROCE_NETDEV=net0 unprivileged ./two-hosts "${options[@]}" ./run-pair 18515 "$@" || failed=1
  elif [ "${NETWORK:-}" = wire ]; then  # Port 4791 of the machine's own loopback may be another user's.
    UROCE_TRANSPORT=wire unprivileged ./two-hosts env -u HOST_B ./run-pair 18515 "$@" || failed=1
  else
    unprivileged ./run-pair "$(free_port)" "$@" || failed=1
  fi
  if [ "$failed" = 1 ] || complaints "${COMPLAINT:-}"; then
    echo "failed: $*"
    tail -n 20 server.log client.log
    return 1
  fi
}
