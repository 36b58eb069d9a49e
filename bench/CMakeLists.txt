add_executable(floor floor.cpp)
foreach(program connections crowd instructions scale)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE rdmacm ibverbs)
endforeach()

find_program(MPICC mpicc.openmpi REQUIRED)
add_custom_command(OUTPUT mpi_pingpong COMMAND ${MPICC} -O2 ${CMAKE_CURRENT_SOURCE_DIR}/mpi_pingpong.c -o mpi_pingpong
                   DEPENDS mpi_pingpong.c VERBATIM)
add_custom_target(mpi_benchmark ALL DEPENDS mpi_pingpong)
