# shellcheck disable=SC2016,SC2030,SC2031 # The commands are expanded by the shell that runs them; tests are no subshells.
load ucx

@test "tags and streams over rc_verbs" {
  export UCX_TLS=rc_v,ud_v
  perftest 50 8 -t tag_lat
  perftest 20 "$MIB" -t tag_bw
  perftest 50 65536 -t stream_bw
}

@test "tags and streams over ud_verbs" {
  export UCX_TLS=ud_v
  perftest 50 8 -t tag_lat
  perftest 20 100000 -t stream_bw
}

@test "put, get and atomics over rc_verbs" {
  export UCX_TLS=rc_v,ud_v
  perftest 20 "$MIB" -t ucp_put_bw
  perftest 20 "$MIB" -t ucp_get
  for operation in add fadd cswap; do perftest 50 8 -t "ucp_$operation"; done
}

@test "put, get and atomics over ud_verbs, where UCX emulates them" {
  export UCX_TLS=ud_v
  perftest 20 65536 -t ucp_put_bw
  perftest 20 65536 -t ucp_get
  perftest 50 8 -t ucp_fadd
}

@test "connecting through librdmacm, with the data checked" {
  export UCX_TLS=rc_v,ud_v UCX_SOCKADDR_TLS_PRIORITY=rdmacm
  local demo="$PREFIX/bin/io_demo -q -d 100000:300000"
  for hosts in 1 2; do
    pair "$hosts" "$(until_finished INT "$demo")" "$demo -o read,write -i 100 -c 1 -P 1000 \$SERVER && touch finished"
    grep -q "total:100 " client.log # Each report, by default one a second, starts the count again.
    expect_bytes $((100 * 100000))
  done
}

@test "under --chaos, with no race that --strict can find" {
  export UCX_TLS=rc_v,ud_v
  look_for_races
  avoid_ucx_findings
  perftest 20 "$MIB" -t tag_bw
  UCX_TLS=ud_v perftest 20 100000 -t stream_bw
  # 1.22 ends its gets with a fence and a put, and rc_verbs_ep.c sets IBV_SEND_FENCE only on READs.
  UROCE_ALLOW=$UROCE_ALLOW,missing-fence perftest 20 65536 -t ucp_get
  # It marks its buffer for the last put while the earlier ones are outstanding: see send_last_iter in its ucp_tests.cc.
  UROCE_ALLOW=$UROCE_ALLOW,send-buffer-changed perftest 20 65536 -t ucp_put_bw
}
