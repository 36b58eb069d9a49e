# shellcheck disable=SC2016,SC2030,SC2031 # The commands are expanded by the shell that runs them; tests are no subshells.
load common

# libfabric would otherwise use shared memory of its own on one host.
export UROCE_PROFILE=efa FI_EFA_ENABLE_SHM_TRANSFER=0

# both COMMAND BYTES: on one host and between two.
both() {
  for hosts in 1 2; do
    pair "$hosts" "$1" "$1 \$SERVER"
    expect_bytes "$2"
  done
}

# pingpong BYTES ARG...: -c checks the data.
pingpong() {
  local command="fi_pingpong -p efa -c -I 10 ${*:2}"
  # conda-forge has the library and none of its tools.
  [ "$GENERATION" = debian ] || command="LD_PRELOAD=\$LD_PRELOAD:$PREFIX/lib/libfabric.so.1 $command"
  both "$command" $((2 * 10 * $1))
}

# with_rings_on_and_off COMMAND...
with_rings_on_and_off() {
  FI_EFA_USE_DATA_PATH_DIRECT=0 "$@"
  [ "$GENERATION" = debian ] || FI_EFA_USE_DATA_PATH_DIRECT=1 "$@" # Debian's is older than the rings.
}

@test "perftest" {
  [ "$GENERATION" = debian ] || skip "conda-forge has no perftest"
  for name in send_lat send_bw read_lat read_bw; do
    both "ib_$name -c SRD -F -x 0 -n 20 -s 4096" $((20 * 4096))
  done
}

@test "libfabric with RDM endpoints" {
  # Newer versions choose the efa-direct fabric for this, where a message is one SEND.
  with_rings_on_and_off pingpong 8192 -e rdm -S 8192
}

@test "libfabric with tagged messages" {
  [ "$GENERATION" = debian ] || skip "2.6.0 sends fi_pingpong's prefix as data; efa-mpi.bats checks its tagged messages"
  pingpong "$MIB" -e rdm -m tagged
}

@test "libfabric with DGRAM endpoints" {
  with_rings_on_and_off pingpong 1024 -e dgram
}

@test "UCX" {
  [ "$GENERATION" = latest ] || skip "Debian's UCX is older than its srd transport"
  export UCX_TLS=srd
  both "$PREFIX/bin/ucx_perftest -n 50 -w 1 -s 8 -t tag_lat" 400
  both "$PREFIX/bin/ucx_perftest -n 20 -w 1 -s $MIB -t tag_bw" $((20 * MIB))
  both "$PREFIX/bin/ucx_perftest -n 20 -w 1 -s $MIB -t ucp_get" $((20 * MIB))
  both "$PREFIX/bin/ucx_perftest -n 20 -w 1 -s $MIB -t ucp_put_bw" $((20 * MIB))
}

@test "librdmacm is refused, with the reason" {
  run ! alone uroce run -- rping -c -a 127.0.0.1
  [[ $output == *"an EFA has no IP address"* ]]
}

@test "the timeline has an arrow for each SEND, in whatever order they came" {
  local command="ib_send_bw -c SRD -F -x 0 -n 100 -s 64"
  alone uroce run --trace trace.json -- sh -c "$command & until $command 127.0.0.1; do sleep 0.1; done; wait"
  [ "$(jq '.traceEvents | map(select(.name == "SEND" and .args.status == "SUCCESS")) | length' trace.json)" = 100 ]
  [ "$(jq '.traceEvents | map(select(.cat == "message")) | group_by(.id) | map(select(length == 2)) | length' trace.json)" = 100 ]
}

@test "stat shows an SRD QP and its traffic" {
  local command="ib_send_lat -c SRD -F -x 0 -n 10000000 -s 64"
  alone uroce run -- bash -c "$command & until $command 127.0.0.1; do sleep 0.1; done &
    until uroce stat --json >stat.json && grep -q '\"messages_sent\": [1-9]' stat.json; do sleep 0.1; done"
  grep -q '"SRD"' stat.json
}
