find_package(GTest REQUIRED)
find_library(VERBS_LIBRARY ibverbs REQUIRED)
find_program(BATS bats REQUIRED)

set(uroce $<TARGET_FILE:uroce>)

# Tests are built for a quick build, not for speed.
add_compile_options(-O1)

add_library(test_support STATIC support/processes.cpp support/side.cpp)
target_include_directories(test_support PUBLIC .)
# The system's own libibverbs, as any program would use: under `uroce run`, ours takes its place.
target_link_libraries(test_support PUBLIC GTest::gmock GTest::gtest_main ${VERBS_LIBRARY})
target_precompile_headers(test_support PRIVATE support/side.h <thread> <random> <future> <filesystem>)

foreach(suite verbs host unit)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${sources})
endforeach()
foreach(suite verbs host)
  target_link_libraries(${suite}_tests PRIVATE test_support)
  target_precompile_headers(${suite}_tests REUSE_FROM test_support)
endforeach()
target_link_libraries(unit_tests PRIVATE uroce_nic GTest::gtest_main)
set_target_properties(unit_tests PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ON
                                            INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO ON)

add_test(NAME unit COMMAND unit_tests)

# A file's tests are in suites whose names begin with the file's.
function(add_suites folder variant)
  file(GLOB sources ${folder}/*.cpp)
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    string(SUBSTRING ${name} 0 1 initial)
    string(SUBSTRING ${name} 1 -1 rest)
    string(TOUPPER ${initial} initial)
    add_test(NAME ${folder}.${variant}.${name}
             COMMAND ${uroce} run ${ARGN} -- $<TARGET_FILE:${folder}_tests> --gtest_filter=${initial}${rest}*)
    set_tests_properties(${folder}.${variant}.${name} PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION "Running 0 tests")
  endforeach()
endfunction()

add_suites(verbs shared --memory auto)
add_suites(verbs copied --memory copy)
add_suites(host shared)

# The programs run from a prefix that was installed and then moved.
file(GLOB scripts CONFIGURE_DEPENDS programs/*.bats)
foreach(script IN LISTS scripts)
  get_filename_component(name ${script} NAME_WE)
  add_test(NAME programs.${name} COMMAND ${BATS} ${script})
  set_tests_properties(programs.${name} PROPERTIES TIMEOUT 600 ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
