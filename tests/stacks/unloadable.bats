# Programs that ignore preloading, or go past the C library.
load common

setup_file() {
  export LISTER=$BATS_FILE_TMPDIR/list_devices
  CGO_ENABLED=0 GOCACHE=$BATS_FILE_TMPDIR/cache go build -o "$LISTER" "$BATS_TEST_DIRNAME/list_devices.go"
}

# As a user other than root, with no capabilities.
unprivileged() {
  alone unshare --map-user=1000 --map-group=1000 "$@"
}

@test "a static program gets a note, and still runs" {
  PATH=$BATS_FILE_TMPDIR:$PATH run limited uroce run -- list_devices
  [[ $output == "uroce: note: $LISTER is statically linked, so it ignores preloading"* && $output != *uroce0* ]]
  echo 'int main(void) { return 7; }' | gcc -static-pie -x c - -o static
  run -7 limited uroce run -- ./static
  [[ $output == *"is statically linked"* ]]
  run -7 limited uroce run --quiet -- ./static
  [ -z "$output" ]
}

@test "a setuid program gets one if it would change the user" {
  if [ "$(id -u)" = 0 ]; then
    install -o 65534 -m 4755 /usr/bin/true other
  else
    ln -s /usr/bin/mount other
  fi
  [[ $(findmnt -no OPTIONS -T "$(realpath other)") != *nosuid* ]] || skip "that file system ignores the setuid bit"
  run -0 limited uroce run -- ./other --version
  [[ $output == "uroce: note: ./other is setuid, so it ignores preloading"* ]]
  install -m 4755 /usr/bin/true ours
  run -0 limited uroce run -- ./ours
  [ -z "$output" ]
}

@test "a script, and the loader itself, get none" {
  printf '#!/bin/sh\n' >script
  chmod +x script
  run -0 limited uroce run -- ./script
  [ -z "$output" ]
  run -0 alone uroce run -- "$(ldd /bin/sh | grep -o '/.*/ld-[^ ]*')" /usr/bin/ibv_devices
  [[ $output == *uroce0* && $output != *note:* ]]
}

@test "a Go program sees the chosen devices under --mount-sysfs" {
  for user in alone unprivileged; do
    run -0 "$user" uroce run --mount-sysfs --profile mlx5-ib --device-name mlx5_0 --devices 2 -- "$LISTER"
    [ "$output" = $'mlx5_0 InfiniBand\nmlx5_1 InfiniBand' ]
  done
}

@test "the user, the rest of /sys and the device stay as they were" {
  run -0 unprivileged uroce run --mount-sysfs -- sh -c 'id -u && cat /sys/class/net/lo/address'
  [ "$output" = $'1000\n00:00:00:00:00:00' ]
  local pingpong="ibv_rc_pingpong -g 1 -n 10 -s 1000"
  run -0 unprivileged sh -c "reporting-uroce run -- $pingpong &
    until ss -Hltn | grep -q .; do sleep 0.02; done
    reporting-uroce run --mount-sysfs -- $pingpong localhost && wait \$!"
  expect_bytes $((2 * 10 * 1000))
}

@test "where no namespace is permitted, it says so and starts nothing" {
  run -125 alone sh -c 'echo 0 >/proc/sys/user/max_mnt_namespaces && uroce run --mount-sysfs -- touch started'
  [[ $output == *"--mount-sysfs needs root or user namespaces"* && ! -e started ]]
}
