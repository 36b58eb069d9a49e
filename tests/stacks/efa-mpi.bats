# The MPI checks over libfabric's efa provider. docs/efa.md explains each setting.
# shellcheck disable=SC2030,SC2031,SC2034 # Tests are no subshells, and mpi.bash reads the variables.
load mpi

export UROCE_PROFILE=efa FI_PROVIDER=efa FI_EFA_ENABLE_SHM_TRANSFER=0 MPIR_CVAR_CH4_NETMOD=ofi
OPENMPI_TRANSPORT=(--mca pml cm --mca mtl ofi --mca btl "self,ofi" --mca osc rdma)
case $("$(mpi_tool mpirun)" --version) in
  # It is too old to do one-sided operations through libfabric.
  *") 4."*) OPENMPI_TRANSPORT=(--mca pml cm --mca mtl ofi --mca btl self --mca osc pt2pt) ;;
  # Under pml cm it can make no window, even over TCP.
  *") 5.0.7"*) OPENMPI_TRANSPORT=(--mca pml ob1 --mca btl "self,ofi" --mca btl_ofi_mode 2 --mca osc rdma) ;;
esac
# libfabric 2.6.0 does not count an injected RDMA write, and MPICH waits for that count.
[ "$MPI" = openmpi ] || export UROCE_SET=rdma_write=false

setup_file() {
  build_mpi_check
}

checks() {
  check_ranks "$@"
  run -1 grep -P "^uroce: (?!note\[fault-injected])" job.log
}

@test "4 ranks on one host" {
  checks 1 4
}

@test "4 ranks on 2 hosts" {
  checks 2 2 --netdev net0
  expect_counted .packets_sent 1000
}

@test "with the rings turned off, on one host and on 2" {
  [ "$GENERATION" = latest ] || skip "Debian's libfabric is older than the rings"
  export FI_EFA_USE_DATA_PATH_DIRECT=0
  checks 1 4
  checks 2 2 --netdev net0
}

@test "2 hosts that lose 5% of the packets" {
  checks 2 1 --netdev net0 --fault drop:rate=5% --seed 1
  expect_counted .packets_retransmitted 100
}
