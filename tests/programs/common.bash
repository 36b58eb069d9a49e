# Stock programs run as a user would run them: unprivileged, from a prefix that was installed and then moved.

bats_require_minimum_version 1.5.0

setup_file() {
  WORK=$(mktemp -d)
  chmod 777 "$WORK"
  cmake --install "$BUILD_DIR" --prefix "$WORK/installed" >/dev/null
  mv "$WORK/installed" "$WORK/moved"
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

uroce() {
  unprivileged "$UROCE" "$@"
}

is_listening() {
  [ -n "$(ss -Hltn "sport = :$1")" ]
}

# Below the range that the kernel hands out by itself.
free_port() {
  local port
  while port=$((15000 + RANDOM % 15000)) && [ -n "$(ss -Htan "sport = :$port")" ]; do :; done
  echo "$port"
}

# pair PROGRAM ARG...: a server and a client, as two separate commands. Both must succeed with no word from uroce.
pair() {
  local port server failed=0
  port=$(free_port)
  uroce run -- "$@" -p "$port" >server.log 2>&1 3>&- &
  server=$!
  while kill -0 "$server" 2>/dev/null && ! is_listening "$port"; do sleep 0.02; done
  uroce run -- "$@" -p "$port" 127.0.0.1 >client.log 2>&1 || failed=1
  wait "$server" || failed=1
  if [ "$failed" = 1 ] || grep -q "^uroce: ${COMPLAINT:-}" server.log client.log; then
    echo "failed: $*"
    tail -n 20 server.log client.log
    return 1
  fi
}
