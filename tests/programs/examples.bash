load common

# The examples, where an unprivileged user can reach them. Each test is alone in its network namespace.
setup() {
  cd "$WORK" || return
  [ -e overrun ] || cp "$TEST_PROGRAMS"/examples/{overrun,unsignalled,reuse,fence,failover,cleanup,cleanup-planted} "$BATS_TEST_DIRNAME/run-pair" .
  export TMPDIR=$WORK
}

alone() {
  unprivileged ./two-hosts env -u HOST_B "$@"
}

# json FILE EXPRESSION: prints the Python expression, in which `it` is the file's content.
json() {
  /usr/bin/python3 -c "import json, sys; it = json.load(open(sys.argv[1])); print($2)" "$1"
}
