# The MPI checks over UCX's mlx5 transports. docs/mlx5.md explains each setting.
# shellcheck disable=SC2030,SC2031,SC2034 # Tests are no subshells, and mpi.bash reads the variables.
load mpi

export UROCE_PROFILE=mlx5
OPENMPI_TRANSPORT=()
# Debian's configuration turns UCX off.
[ "$GENERATION" = latest ] || OPENMPI_TRANSPORT=(--mca pml ucx --mca osc ucx)

setup_file() {
  build_mpi_check
}

@test "4 ranks on one host, over each transport" {
  for transport in rc_x dc_x ud_x; do UCX_TLS=$transport,self check_ranks 1 4; done
}

@test "4 ranks on 2 hosts, over what UCX chooses" {
  unset UCX_TLS
  SENDERS=2 check_ranks 2 2 --netdev net0
  expect_counted .packets_sent 1000
}

@test "DC between 2 hosts that lose 2% of the packets" {
  UCX_TLS=dc_x,self check_ranks 2 2 --netdev net0 --fault drop:rate=2% --seed 1
  expect_counted .packets_retransmitted 100
}
