# shellcheck disable=SC2016 # The commands are expanded by the shell that runs them.
# The newest rdma-core. ../programs has the same and more for Debian's.
load common

# Version and name of each definition. A name that we export without a version serves every version.
exports() {
  objdump -T "$1" | awk '/ D[FO] \.(text|bss|data)/ { sub(/.*PRIVATE.*|Base/, "any", $(NF-1)); print $(NF-1), $NF }' |
    grep -v '^(' | sort
}

versions() {
  objdump -p "$1" | awk '/^Version definitions/, /^$/ { if (NF == 4) print $4 }' | sort
}

@test "we export every function and version that it does" {
  for library in libibverbs.so.1 librdmacm.so.1 libefa.so.1 libmlx5.so.1; do
    for list in exports versions; do
      "$list" "$PREFIX/lib/$library" >theirs
      [ "$(wc -l <theirs)" -gt 5 ]
      run -0 comm -23 theirs <("$list" "$BUILD_DIR/lib/uroce/$library")
      [ -z "$output" ]
    done
  done
}

@test "ibv_devinfo shows the device" {
  run -0 alone uroce run -- "$PREFIX/bin/ibv_devinfo" -v
  [[ $output == *"hca_id:	uroce0"* && $output == *PORT_ACTIVE* && $output != *"uroce: "* ]]
}

@test "the pingpongs" {
  for hosts in 1 2; do
    for kind in rc uc ud srq; do
      local command="$PREFIX/bin/ibv_${kind}_pingpong -g 1 -s 1000 -n 100 -c"
      pair "$hosts" "$command" "$command \$SERVER"
      run -1 grep "invalid data" server.log
      expect_bytes $((2 * 100 * 1000))
    done
  done
}

@test "the examples of librdmacm" {
  for hosts in 1 2; do
    pair "$hosts" "$PREFIX/bin/rping -s -a \$SERVER -C 20 -S 1000 -V" \
      "rping-client $PREFIX/bin/rping 20 -a \$SERVER -S 1000 -V"
    expect_bytes $((2 * 20 * 1000))
    for program in ucmatose udaddy; do
      pair "$hosts" "$PREFIX/bin/$program" "$PREFIX/bin/$program -s \$SERVER"
      expect_counted .messages_sent 10
    done
  done
}
