# Starts the jobs of MPI, which is openmpi or mpich. docs/compatibility.md explains each setting.
load common

export UCX_TLS=rc_v,ud_v,self MPIR_CVAR_NOLOCAL=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 # We are root of a user namespace.

OPENMPI_TRANSPORT=(--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any)

mpi_tool() {
  if [ "$GENERATION" = debian ]; then echo "/usr/bin/$1.$MPI"; else echo "$BUILD_DIR/latest/$MPI/bin/$1"; fi
}

build_mpi_check() {
  # conda-forge's wrappers expect its own compiler, which sets the run path.
  OMPI_CC=gcc MPICH_CC=gcc "$(mpi_tool mpicc)" -O3 "$BATS_TEST_DIRNAME/mpi_check.c" -o "$BATS_FILE_TMPDIR/mpi_check" \
    -Wl,-rpath,"$(dirname "$(mpi_tool mpicc)")/../lib"
}

# launcher HOSTS RANKS_ON_EACH: sets MPIRUN.
launcher() {
  local hosts
  hosts=$(seq -s , -f "host%g:$2" "$1")
  MPIRUN=("$(mpi_tool mpirun)" -n $(($1 * $2)) -host "$hosts")
  if [ "$MPI" = mpich ]; then
    MPIRUN+=(-launcher rsh -launcher-exec /run/cluster/on-host)
  else
    MPIRUN+=(--mca plm_rsh_agent on-host --bind-to none "${OPENMPI_TRANSPORT[@]}")
  fi
}

# job HOSTS COMMAND...: leaves the output in job.log.
job() {
  # In MPI_Finalize, a rank may flush a connection to one that has left.
  limited cluster "$@" >job.log 2>&1 && EXCUSED="peer-absent|no-answer" expect_no_errors job.log && return
  tail -n 40 job.log
  return 1
}

on_one_host() {
  launcher 1 4
  job 1 reporting-uroce run --require-traffic -- "${MPIRUN[@]}" "$@"
}

on_four_hosts() {
  launcher 4 2
  job 4 "${MPIRUN[@]}" reporting-uroce run --require-traffic --netdev net0 -- "$@"
  expect_counted .packets_sent 1000
}

# check_ranks HOSTS RANKS_ON_EACH OPTION...: SENDERS is how many ranks must reach their neighbour through the device.
check_ranks() {
  local largest=$((2 * MIB))
  rm -f report.*.json
  launcher "$1" "$2"
  # MPICH's ranks are told of the PCI devices by their launcher, so that must see ours too.
  job "$1" uroce run -- "${MPIRUN[@]}" reporting-uroce run --require-traffic "${@:3}" -- \
    "$BATS_FILE_TMPDIR/mpi_check" "$largest"
  grep -qx "$(($1 * $2)) ranks agree up to $largest bytes" job.log
  expect_bytes $((${SENDERS:-$1 * $2} * 5 * largest))
}
