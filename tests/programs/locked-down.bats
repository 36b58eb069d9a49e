load common

# confined SCRIPT: runs it in namespaces of its own, where loopback is down. `ends OPTION...` there runs a checked pair.
confined() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  SECONDS_ALLOWED=60 unprivileged unshare --user --map-root-user --mount --net --pid --mount-proc --kill-child bash -ec '
    PATH=$PATH:/usr/sbin:/sbin
    ends() {
      "$UROCE" run "$@" -- ibv_rc_pingpong -g 1 -c -n 50 &
      until ss -Hltn | grep -q :18515; do sleep 0.02; done
      "$UROCE" run "$@" -- ibv_rc_pingpong -g 1 -c -n 50 127.0.0.1
      wait $!
    }
    '"$1"
}

@test "a read-only root, no HOME and only loopback, with a small /dev/shm or none" {
  for shm in "mount -t tmpfs -o size=64m tmpfs /dev/shm" "mount -t tmpfs tmpfs /dev; : >/dev/null"; do
    run -0 confined "ip link set lo up; unset HOME TMPDIR; $shm
      for place in / /tmp; do mount --rbind \$place \$place; mount -o remount,bind,ro \$place; done
      cd /; if touch /tmp/writable 2>&-; then exit 9; fi
      ends; ends --memory copy; ends --transport wire"
    [[ $output != *"uroce: "* && $(grep -c "50 iters" <<<"$output") = 6 ]]
  done
  # shellcheck disable=SC2016
  run -0 confined 'TMPDIR=/sys "$UROCE" run --report /dev/stdout -- ibv_devinfo -l | cat'
  [[ $output == *'"format": 1'* ]]
}

@test "with loopback down, shared memory works, and the wire says what it lacks" {
  # shellcheck disable=SC2016
  run -0 confined '"$UROCE" doctor'
  [[ $output == *"ip link set lo up"* && $output == *"ok       self-test in shared memory"* ]]
}

@test "with no /proc, it says so" {
  # shellcheck disable=SC2016
  run ! confined 'ip link set lo up; mount -t tmpfs tmpfs /proc; "$UROCE" run -- ibv_rc_pingpong -g 1'
  [[ $output == *"/proc"* ]]
}
