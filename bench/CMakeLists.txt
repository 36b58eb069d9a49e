add_executable(floor floor.cpp)
find_library(ISAL_LIBRARY isal REQUIRED)
add_executable(packets packets.cpp)
target_link_libraries(packets PRIVATE ibverbs ${ISAL_LIBRARY})
set(verbs_programs connections crowd events instructions rings scale)
foreach(program ${verbs_programs})
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE rdmacm ibverbs)
endforeach()
target_include_directories(rings PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)  # For the rings' layouts.
target_link_libraries(rings PRIVATE mlx5)
add_library(idle_thread MODULE idle_thread.cpp)
target_link_libraries(idle_thread PRIVATE Threads::Threads)

find_program(MPICC mpicc.openmpi REQUIRED)
add_custom_command(OUTPUT mpi_loop COMMAND ${MPICC} -O2 ${CMAKE_CURRENT_SOURCE_DIR}/mpi_loop.c -o mpi_loop
                   DEPENDS mpi_loop.c VERBATIM)
add_custom_target(benchmarks ALL DEPENDS mpi_loop)
add_dependencies(benchmarks floor packets idle_thread ${verbs_programs})
