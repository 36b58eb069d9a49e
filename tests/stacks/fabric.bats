load common

# pingpong BYTES ARG...: on one host and between two. -c checks the data.
pingpong() {
  local command="fi_pingpong -c -I 10 ${*:2}"
  # conda-forge has the library and none of its tools.
  [ "$GENERATION" = debian ] || command="LD_PRELOAD=\$LD_PRELOAD:$PREFIX/lib/libfabric.so.1 $command"
  for hosts in 1 2; do
    # libfabric finds the inline limit by asking for more.
    pair "$hosts" "$command" "$command \$SERVER"
    expect_bytes $((2 * 10 * $1))
  done
}

@test "verbs with MSG endpoints" {
  pingpong "$MIB" -p verbs -e msg
}

@test "verbs with DGRAM endpoints" {
  pingpong 1024 -p verbs -e dgram
}

@test "verbs;ofi_rxm, untagged and tagged" {
  pingpong "$MIB" -p "'verbs;ofi_rxm'" -e rdm
  pingpong "$MIB" -p "'verbs;ofi_rxm'" -e rdm -m tagged
}

@test "under --chaos, with no race that --strict can find" {
  look_for_races
  pingpong "$MIB" -p verbs -e msg
  pingpong "$MIB" -p "'verbs;ofi_rxm'" -e rdm -m tagged
}
