load mpi

setup_file() {
  build_mpi_check
}

# At the largest size alone, each rank sends two messages, a put and a get, and takes part in three collectives.
LEAST_BY_A_RANK=$((5 * 16 * MIB))

@test "4 ranks on one host, under one uroce run" {
  on_one_host "$BATS_FILE_TMPDIR/mpi_check"
  grep -qx "4 ranks agree up to 16777216 bytes" job.log
  expect_bytes $((4 * LEAST_BY_A_RANK))
}

@test "8 ranks on 4 hosts, each under its own" {
  on_four_hosts "$BATS_FILE_TMPDIR/mpi_check"
  grep -qx "8 ranks agree up to 16777216 bytes" job.log
  expect_bytes $((8 * LEAST_BY_A_RANK))
}

@test "a correct job passes --strict in silence, also on a NIC that rounds its queues up" {
  launcher 1 2
  avoid_ucx_findings
  # In MPI_Finalize, a rank may flush a connection to one that has left.
  run -0 limited cluster 1 uroce run --strict --require-traffic --profile mlx5 --allow peer-absent -- "${MPIRUN[@]}" \
    "$BATS_FILE_TMPDIR/mpi_check" 65536
  [[ $output == *"2 ranks agree"* && $output != *uroce:* ]]
}

@test "under --chaos, with no race that --strict can find" {
  look_for_races
  avoid_ucx_findings
  on_one_host "$BATS_FILE_TMPDIR/mpi_check" 262144
  grep -qx "4 ranks agree up to 262144 bytes" job.log
  expect_counted .messages_sent 100
}

@test "--require-traffic catches a job that passes over another transport" {
  launcher 1 2
  # Not TCP: over that, MPICH now and then hangs on a busy machine.
  UCX_TLS=posix,self run -3 limited cluster 1 uroce run --require-traffic -- "${MPIRUN[@]}" "$BATS_FILE_TMPDIR/mpi_check" 64
  [[ $output == *"2 ranks agree up to 64 bytes"* ]]
}
