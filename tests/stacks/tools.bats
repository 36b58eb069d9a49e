# Programs under sanitizers, debuggers and interpreters.
load common

build() {
  gcc -g -O1 "$@" "$BATS_TEST_DIRNAME/transfer.c" -o transfer -lrdmacm -libverbs
}

# transfers COMMAND...: over shared memory and over the wire.
transfers() {
  for transport in auto wire; do
    rm -f report.*.json
    run -0 alone reporting-uroce run --transport "$transport" -- "$@"
    [[ $output == *"the data came back inverted"* && $output != *"uroce: "* ]]
    expect_bytes $((2 * MIB))
  done
}

# Older sanitizers cannot cope with the address randomisation of newer kernels.
@test "AddressSanitizer, with its leak check" {
  build -fsanitize=address,undefined -fno-sanitize-recover=all
  transfers setarch -R ./transfer
}

@test "ThreadSanitizer" {
  build -fsanitize=thread
  transfers setarch -R ./transfer
}

@test "valgrind" {
  build
  transfers valgrind -q --error-exitcode=9 ./transfer
  [ "$output" = "the data came back inverted" ]
}

@test "gdb, with a stop on the way" {
  build
  transfers gdb -nx -batch -return-child-result -ex 'break finish' -ex run -ex backtrace -ex continue ./transfer
  [[ $output == *"in serve "* ]]
}

@test "strace" {
  build
  transfers strace -f -o calls ./transfer
  grep -q sendmsg calls
}

@test "Python" {
  run -0 alone reporting-uroce run -- /usr/bin/python3 "$BATS_TEST_DIRNAME/transfer.py"
  [ "$output" = "the halves are equal" ]
  expect_bytes "$MIB"
}

# Open MPI names its session folders after the host and the process id, which are the same in every cluster.
@test "each host of a cluster has temporary files of its own" {
  # shellcheck disable=SC2016 # For the hosts' shells.
  run -0 limited cluster 2 sh -ec 'file=$(mktemp); on-host host2 test ! -e "$file"; echo "$file"'
  [ ! -e "$output" ]
}
