load common

@test "ibv_devices and ibv_devinfo show the device" {
  run -0 uroce run -- ibv_devices
  [[ $output == *uroce0* ]]
  run -0 uroce run -- ibv_devinfo -v
  [[ $output == *PORT_ACTIVE* && $output == *"::ffff:127.0.0.1, RoCE v2"* && $output != *"uroce: "* ]]
}

@test "each pingpong, polling and with events" {
  for kind in rc uc ud srq; do
    pair "ibv_${kind}_pingpong" -g "$(gid)" -c -n 100 -r 20
    pair "ibv_${kind}_pingpong" -g "$(gid)" -c -e
    grep -q "1000 iters" client.log
  done
}

@test "through a router" {
  [[ $NETWORK == ipv? ]] || skip "it takes two hosts"
  TWO_HOSTS=--router pair ibv_rc_pingpong -g "$(gid)" -c -n 100
}

@test "XRC" {
  pair ibv_xsrq_pingpong -g "$(gid)" -c 1 -n 100
}

@test "the ibv_wr_ calls, on-demand paging, device memory and timestamps" {
  for options in -N -o "-o -O" "-o -P" -j -t; do
    read -ra words <<<"$options"
    pair ibv_rc_pingpong -g "$(gid)" -c -n 50 "${words[@]}"
  done
}

@test "with --memory copy" {
  UROCE_MEMORY=copy pair ibv_rc_pingpong -g "$(gid)" -c -n 100
}

@test "without a GID it fails as on a RoCE card, and says why" {
  run -1 pair ibv_rc_pingpong
  [[ $output == *"error[grh-required]: ibv_modify_qp returned EINVAL"* ]]
}
