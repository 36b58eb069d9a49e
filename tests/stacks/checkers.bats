# What memory checkers learn of transfers, with no option. Older sanitizers cannot cope with the address randomisation
# of newer kernels.
load common

export ASAN_OPTIONS=detect_leaks=0

# check TRANSPORT MISTAKE: runs ./checked under CHECKER.
check() {
  alone uroce run --transport "$1" -- "${CHECKER[@]}" ./checked "$2"
}

finds_invalid_memory() {
  for transport in auto wire; do
    run -0 check "$transport" none
    [ "$output" = "done" ]
    run ! check "$transport" write-past-end
    [[ $output == *"error[invalid-memory]: RDMA_WRITE from QP"*"byte 19992"*"$1"* ]]
  done
  run ! check auto write-to-freed
  [[ $output == *"error[invalid-memory]: RDMA_WRITE from QP"*"byte 0"*"$2"* ]]
  run ! check auto receive-to-freed
  [[ $output == *"error[invalid-memory]: receive 9"*"posted at serve"*"$2"* ]]
}

@test "AddressSanitizer" {
  gcc -g -fsanitize=address "$BATS_TEST_DIRNAME/checked.c" -o checked -lrdmacm -libverbs
  CHECKER=(setarch -R)
  finds_invalid_memory heap-buffer-overflow heap-use-after-free
}

@test "valgrind" {
  gcc -g "$BATS_TEST_DIRNAME/checked.c" -o checked -lrdmacm -libverbs
  CHECKER=(valgrind -q --leak-check=no --error-exitcode=9)
  finds_invalid_memory "0 bytes after a block" "free'd"
}

@test "MemorySanitizer" {
  clang -g -fsanitize=memory "$BATS_TEST_DIRNAME/checked.c" -o checked -lrdmacm -libverbs
  CHECKER=(setarch -R)
  for transport in auto wire; do
    run -0 check "$transport" none
    [ "$output" = "done" ]
  done
  run -0 check auto send-uninitialised
  [[ $output == *"warning[uninitialised-send]: RDMA_WRITE"*"posted at visit"* ]]
}
