# Middleware, applications and tools on top of uroce, and the ways to install it.
find_program(BATS bats REQUIRED)

# add_stack(NAME GENERATION [MPI]): common.bash says what GENERATION means.
function(add_stack name generation)
  string(JOIN . test stacks ${name} ${ARGN} ${generation})
  # `make test-latest` asks for this configuration, once it has installed those stacks.
  string(REPLACE debian "" configuration ${generation})
  add_test(NAME ${test} CONFIGURATIONS ${configuration} COMMAND ${BATS} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.bats)
  set_tests_properties(${test} PROPERTIES TIMEOUT 900
                       ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};GENERATION=${generation};MPI=${ARGN}")
endfunction()

foreach(generation debian latest)
  add_stack(ucx ${generation})
  add_stack(fabric ${generation})
  add_stack(mpi ${generation} openmpi)
  add_stack(mpi ${generation} mpich)
  add_stack(mlx5 ${generation})
  add_stack(mlx5-mpi ${generation} openmpi)
  add_stack(mlx5-mpi ${generation} mpich)
  add_stack(efa ${generation})
  add_stack(efa-mpi ${generation} openmpi)
endforeach()
add_stack(efa-mpi latest mpich)  # Debian's has only UCX.
add_stack(hpcc debian openmpi)
set_tests_properties(stacks.hpcc.openmpi.debian PROPERTIES RUN_SERIAL ON)  # Its eight ranks spin.
add_stack(rdma-core latest)
foreach(name applications tools checkers recipes files verdicts findings trace private-copies unloadable packages tour)
  add_stack(${name} debian)
endforeach()

# The scripts compile these as a user would. The target is here so that clang-tidy sees them.
enable_language(C)
find_path(OPENMPI_INCLUDE mpi.h PATH_SUFFIXES openmpi REQUIRED)
file(GLOB programs CONFIGURE_DEPENDS *.c ${PROJECT_SOURCE_DIR}/examples/tour/*.c ${PROJECT_SOURCE_DIR}/bench/*.c)
add_library(stack_programs OBJECT EXCLUDE_FROM_ALL ${programs})
target_include_directories(stack_programs SYSTEM PRIVATE ${OPENMPI_INCLUDE})
