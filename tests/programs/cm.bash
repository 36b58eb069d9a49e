load common

# cm_pair SERVER CLIENT: see cm-pair. Both must succeed with no word from uroce. NETWORK is as for `pair`.
cm_pair() {
  local place=(env -u HOST_B)
  [ "$NETWORK" = memory ] || place=(env UROCE_NETDEV=net0 SERVER="${SERVER:-192.0.2.1}")
  cp "$BATS_TEST_DIRNAME/cm-pair" .
  if ! unprivileged ./two-hosts "${place[@]}" ./cm-pair "$@" || complaints | grep -Ev "\[(${EXCUSED:-})\]"; then
    echo "failed: $2"
    tail -n 20 server.log client.log
    return 1
  fi
}
