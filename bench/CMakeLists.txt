add_executable(floor floor.cpp)
add_executable(connections connections.cpp)
target_link_libraries(connections PRIVATE rdmacm ibverbs)

find_program(MPICC mpicc.openmpi REQUIRED)
add_custom_command(OUTPUT mpi_pingpong COMMAND ${MPICC} -O2 ${CMAKE_CURRENT_SOURCE_DIR}/mpi_pingpong.c -o mpi_pingpong
                   DEPENDS mpi_pingpong.c VERBATIM)
add_custom_target(mpi_benchmark ALL DEPENDS mpi_pingpong)
