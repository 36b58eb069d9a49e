# Runs ucx_perftest.
load common

setup_file() {
  # A ucx_perftest that is built with MPI expects mpirun whenever its input is no terminal. The others lack the option.
  if ldd "$PREFIX/bin/ucx_perftest" | grep -q libmpi; then export OVER_SOCKETS="-P 0"; fi
}

# perftest COUNT BYTES ARG...: on one host and between two, or on HOSTS.
perftest() {
  local command="$PREFIX/bin/ucx_perftest ${OVER_SOCKETS:-} -n $1 -w 1 -s $2 ${*:3}"
  for hosts in ${HOSTS:-1 2}; do
    pair "$hosts" "$command" "$command \$SERVER"
    expect_bytes $(($1 * $2))
  done
}
