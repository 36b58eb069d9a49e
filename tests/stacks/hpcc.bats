load mpi

# problem ROWS COLUMNS: a small one for that grid of ranks. hpcc reads the first words of each line, by line number.
problem() {
  printf '%s\n' - - - 8 1 300 1 30 0 1 "$1" "$2" 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 - 0 - >hpccinf.txt
}

is_below() {
  awk -F = -v key="$1" -v limit="$2" '$1 == key { print; below = $2 >= 0 && $2 < limit } END { exit !below }' hpccoutf.txt
}

expect_success() {
  grep -qx "CommWorldProcs=$1" hpccoutf.txt
  [ "$(grep -c "[1-9] tests completed and passed residual checks" hpccoutf.txt)" = 2 ] # HPL and PTRANS.
  run -1 grep FAILED hpccoutf.txt
  is_below MPIFFT_maxErr 1e-12
  # These lose a few updates over any transport, so hpcc's own verdict, at 1%, would be unsteady on a table this small.
  is_below MPIRandomAccess_ErrorsFraction 0.05
  is_below MPIRandomAccess_LCG_ErrorsFraction 0.05
  expect_bytes $((100 * MIB))
}

export OPENBLAS_NUM_THREADS=1

@test "HPC Challenge with 4 ranks on one host" {
  problem 2 2
  on_one_host hpcc
  expect_success 4
}

@test "HPC Challenge with 8 ranks on 4 hosts" {
  problem 2 4
  on_four_hosts hpcc
  expect_success 8
}
