# Programs that use libmlx5. docs/mlx5.md explains each setting.
# shellcheck disable=SC2016,SC2030,SC2031 # The commands are expanded by the shell that runs them; tests are no subshells.
load ucx

export UROCE_PROFILE=mlx5

# tags_puts_gets_and_atomics UCX_TLS
tags_puts_gets_and_atomics() {
  export UCX_TLS=$1
  perftest 50 8 -t tag_lat
  perftest 10 "$MIB" -t tag_bw
  perftest 10 65536 -t ucp_put_bw
  perftest 10 65536 -t ucp_get
  for operation in fadd cswap; do perftest 50 8 -t "ucp_$operation"; done
  run -1 grep "^uroce: " server.log client.log
}

@test "UCX offers its mlx5 transports, unless vendor_verbs is off" {
  avoid_ucx_findings
  run -0 alone uroce run --strict -- "$PREFIX/bin/ucx_info" -d
  [[ $output == *"Transport: dc_mlx5"* && $output == *"Transport: rc_mlx5"* && $output == *"Transport: ud_mlx5"* ]]
  [[ $output != *"uroce: "* ]]
  run -0 alone uroce run --set vendor_verbs=false -- "$PREFIX/bin/ucx_info" -d
  [[ $output == *"Transport: rc_verbs"* && $output != *"_mlx5"* ]]
}

@test "UCX over rc_x" {
  tags_puts_gets_and_atomics rc_x
}

@test "UCX over dc_x" {
  tags_puts_gets_and_atomics dc_x
}

@test "UCX over ud_x" {
  tags_puts_gets_and_atomics ud_x
}

# Each end waits for the other's sum to appear.
@test "UCX's atomics land where they were aimed" {
  for transport in rc_mlx5 dc_mlx5; do perftest 50 8 -t add_lat -x "$transport" -d uroce0:1; done
}

@test "UCX on InfiniBand, where address vectors are compact, and asleep between messages" {
  for UCX_TLS in rc_x dc_x ud_x; do
    export UCX_TLS
    # So many that DC's flow control has to answer by the sender's LID.
    HOSTS=1 UROCE_PROFILE=mlx5-ib perftest 3000 64 -t tag_bw
    perftest 20 8 -t tag_lat -E sleep
  done
}

@test "UCX with the data checked" {
  export UCX_SOCKADDR_TLS_PRIORITY=rdmacm
  local demo="$PREFIX/bin/io_demo -q -d 100:300000"
  for UCX_TLS in rc_x dc_x ud_x; do
    export UCX_TLS
    for hosts in 1 2; do
      # The server may still be sending when the client has left.
      EXCUSED="peer-absent|peer-state|no-answer" pair "$hosts" "$(until_finished INT "$demo")" \
        "$demo -o read,write -i 50 -c 1 -P 1000 \$SERVER && touch finished"
      grep -q "total:50 " client.log
      expect_bytes $((50 * 50000))
    done
  done
}

@test "perftest over DC" {
  [ "$GENERATION" = debian ] || skip "conda-forge has no perftest"
  export EXCUSED=unsupported # It asks DEVX how many READs may be outstanding, and does without.
  for name in send_lat send_bw write_lat write_bw read_lat read_bw atomic_bw; do
    local size=4096 option="-s 4096"
    [[ $name != atomic* ]] || size=8 option=
    for hosts in 1 2; do
      pair "$hosts" "ib_$name -c DC -F -x 3 -n 20 $option" "ib_$name -c DC -F -x 3 -n 20 $option \$SERVER"
      expect_bytes $((20 * size))
    done
  done
}

@test "the timeline has an arrow for each SEND from a ring, and stat shows DC QPs" {
  export UCX_TLS=dc_x
  local command="$PREFIX/bin/ucx_perftest ${OVER_SOCKETS:-} -t tag_lat -w 1"
  alone uroce run --trace trace.json -- sh -c "$command -n 50 & until $command -n 50 127.0.0.1; do sleep 0.1; done; wait"
  [ "$(jq '.traceEvents | map(select(.cat == "message")) | group_by(.id) | map(select(length == 2)) | length' trace.json)" -ge 100 ]
  alone uroce run -- bash -c "$command & until $command 127.0.0.1; do sleep 0.1; done &
    until uroce stat --json >stat.json && grep -q '\"messages_sent\": [1-9][0-9]' stat.json; do sleep 0.1; done"
  grep -q '"DCI"' stat.json
  grep -q '"DCT"' stat.json
}
