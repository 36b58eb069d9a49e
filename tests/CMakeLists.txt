find_package(GTest REQUIRED)
find_library(VERBS_LIBRARY ibverbs REQUIRED)
find_program(BATS bats REQUIRED)

set(uroce $<TARGET_FILE:uroce>)

# Tests are built for a quick build, not for speed.
add_compile_options(-O1)

add_library(test_support STATIC support/processes.cpp support/side.cpp support/surroundings.cpp)
target_include_directories(test_support PUBLIC .)
# The system's own libibverbs, as any program would use: under `uroce run`, ours takes its place.
target_link_libraries(test_support PUBLIC GTest::gmock GTest::gtest_main ${VERBS_LIBRARY})
target_precompile_headers(test_support PRIVATE support/side.h <thread> <random> <future> <filesystem>)

foreach(suite verbs host wire profiles unit)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${sources})
endforeach()
foreach(suite verbs host wire profiles)
  target_link_libraries(${suite}_tests PRIVATE test_support)
endforeach()
target_precompile_headers(verbs_tests REUSE_FROM test_support)
target_precompile_headers(host_tests REUSE_FROM test_support)
target_precompile_headers(profiles_tests REUSE_FROM test_support)
add_executable(probe interop/probe.cpp)
target_link_libraries(probe PRIVATE test_support)
target_link_libraries(wire_tests PRIVATE uroce_roce)
target_link_libraries(unit_tests PRIVATE uroce_roce GTest::gtest_main)
target_include_directories(unit_tests PRIVATE .)
target_compile_definitions(unit_tests PRIVATE CAPTURES="${CMAKE_CURRENT_SOURCE_DIR}/wire/captures")
set_target_properties(unit_tests wire_tests PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ON
                                            INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO ON)

add_test(NAME unit COMMAND unit_tests)

set(two_hosts ${PROJECT_SOURCE_DIR}/scripts/two-hosts)
# Alone in a network namespace, since port 4791 of the machine's own loopback may be another user's.
set(one_host ${two_hosts} env -u HOST_B)
set(on_net0 ${uroce} run --netdev net0)

# These runtimes do not start under the widest address randomization.
set(fixed_layout setarch -R)
# The test programs free nothing, so leaks are the fuzzers' to find. Some crash on purpose, or have other preloads.
set(sanitizer_options ASAN_OPTIONS=detect_leaks=0:handle_segv=0:verify_asan_link_order=0:allocator_may_return_null=1
    UBSAN_OPTIONS=print_stacktrace=1:handle_segv=0 TSAN_OPTIONS=halt_on_error=1:die_after_fork=0:atexit_sleep_ms=0)

set(seconds_per_suite 600)
if(CMAKE_CROSSCOMPILING)
  set(seconds_per_suite 1800)  # For the emulator of machines/arm64.
endif()

# add_plain_suite(NAME FILTER COMMAND...): runs the tests of the folder that NAME begins with.
function(add_plain_suite name filter)
  string(REGEX MATCH "^[a-z0-9]+" folder ${name})
  add_test(NAME ${name} CONFIGURATIONS ${configuration}
           COMMAND ${ARGN} -- $<TARGET_FILE:${folder}_tests> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${seconds_per_suite} FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

# add_sanitized_suite(KIND NAME FILTER COMMAND...): with the uroce of that sanitized build, which `make sanitize` makes.
function(add_sanitized_suite kind name filter)
  string(REPLACE ${uroce} ${PROJECT_BINARY_DIR}/${kind}/bin/uroce command "${ARGN}")
  set(configuration sanitized)
  add_plain_suite(${name}.${kind} ${filter} ${fixed_layout} ${command})
  set_tests_properties(${name}.${kind} PROPERTIES ENVIRONMENT "TEST_SANITIZER=${kind};${sanitizer_options}")
endfunction()

function(add_suite)
  add_plain_suite(${ARGN})
  add_sanitized_suite(address ${ARGN})
endfunction()

set(all_but_counts *-Lifetimes.EachCount*)  # It is slow, and moves no data.
add_suite(verbs.shared * ${uroce} run --memory share)
add_suite(verbs.copied ${all_but_counts} ${uroce} run)
add_suite(verbs.wire ${all_but_counts} ${one_host} ${uroce} run --transport wire)
add_suite(verbs.ipv4 ${all_but_counts} ${two_hosts} ${on_net0})
add_suite(verbs.ipv6 ${all_but_counts} ${two_hosts} env TEST_GID=2 ${on_net0})
# As the real root, where there is one. Multicast and XRC domains stay within one user.
add_suite(verbs.users ${all_but_counts}:Datagrams.ToAGroup*:Xrc.OneQpReaches*:Xrc.AReceiveQpLives*
          env TEST_USERS=1 ${uroce} run)

set(traffic Transfer*:Atomics*:Srq*)
add_suite(verbs.link-local ${traffic} ${two_hosts} env TEST_GID=0 ${on_net0})
set(old_kernel ${one_host} TEST_OLD_KERNEL=1 GLIBC_TUNABLES=glibc.pthread.rseq=0 ${uroce} run)
add_plain_suite(verbs.old-kernel ${all_but_counts} ${old_kernel})
add_plain_suite(verbs.old-kernel-wire ${traffic}:Datagrams*:Regions* ${old_kernel} --transport wire)
add_suite(verbs.no-gso ${traffic} ${two_hosts} ${on_net0} --gso off)
add_suite(verbs.loss-1 TransferRc*:Atomics* ${two_hosts} --loss 1 ${on_net0})
add_suite(verbs.loss-10 TransferRc.ASeededMix*:TransferRc.Read* ${two_hosts} --loss 10 ${on_net0})
# With three addresses, GIDs 4 to 6 are RoCE v1, 7 to 9 are tagged v2, and 10 to 12 are tagged v1.
foreach(gid 4 7 8 10)
  add_suite(verbs.raw-gid-${gid} Transfer*:Datagrams.AreDropped* ${two_hosts} env TEST_KEEP_CAPABILITIES=1 TEST_GID=${gid}
            ${on_net0} --vlan 5)
endforeach()

add_suite(profiles.shared * ${one_host} ${uroce} run)
add_suite(profiles.wire *:-*Counts*:*Sizes*:*Multicast* ${one_host} ${uroce} run --transport wire)

add_suite(host.pages Pages*:Rings*:Garbage* ${uroce} run)
add_suite(host.peers Peers* ${uroce} run --memory share)  # Only a copy by the CPU can be stopped half way.
add_suite(wire.strangers Strangers* ${one_host} ${uroce} run --netdev lo)
add_suite(wire.hosts Hosts* ${two_hosts} env TEST_KEEP_CAPABILITIES=1 ${on_net0})
add_suite(wire.load Load* ${two_hosts} ${on_net0})
# It counts resent packets, and a responder that waits for a core cannot be told from a loss.
set_tests_properties(wire.load wire.load.address PROPERTIES RUN_SERIAL ON)
add_suite(wire.routers Routers* ${two_hosts} --router --mtu 9000 ${on_net0})
add_suite(wire.impostors Impostors* env TEST_UROCE=${uroce} ${uroce} run)

add_library(quick_clock MODULE programs/quick_clock.cpp)

# add_script(NAME NETWORK): programs/common.bash says what NETWORK means.
function(add_script name network)
  set(command ${BATS} ${CMAKE_CURRENT_SOURCE_DIR}/programs/${name}.bats)
  set(test programs.${name}.${network})
  set(environment TEST_PROGRAMS=${PROJECT_BINARY_DIR} NETWORK=${network})
  add_test(NAME ${test} COMMAND ${command})
  set_tests_properties(${test} PROPERTIES TIMEOUT 900 ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};${environment}")
  add_test(NAME ${test}.address CONFIGURATIONS sanitized COMMAND ${fixed_layout} ${command})
  set_tests_properties(${test}.address PROPERTIES TIMEOUT 900 ENVIRONMENT
                       "BUILD_DIR=${PROJECT_BINARY_DIR}/address;${environment};TEST_SANITIZER=address;${sanitizer_options}")
endfunction()

foreach(name command loading pyverbs profile import matrix nics)
  add_script(${name} memory)
endforeach()
foreach(network memory wire ipv4 ipv6)
  add_script(pingpong ${network})
  add_script(perftest ${network})
endforeach()
add_script(capture ipv4)

# Processes of one network namespace that use multicast contact each other, and some tests count descriptors.
foreach(test verbs.shared verbs.copied host.pages host.peers programs.perftest.memory programs.pingpong.memory
             programs.pyverbs.memory programs.loading.memory programs.nics.memory)
  set_tests_properties(${test} ${test}.address PROPERTIES RESOURCE_LOCK own_namespace)
endforeach()

include(cm/suites.cmake)
include(diagnostics/suites.cmake)
include(efa/suites.cmake)
include(mlx5/suites.cmake)
include(reliability/suites.cmake)

# One unit per program, as in src/: clang-tidy spends ten seconds on the headers of each unit.
set_target_properties(test_support unit_tests verbs_tests host_tests wire_tests profiles_tests cm_tests diagnostics_tests
                      efa_tests reliability_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# TSan gives every frame a cleanup, which a cancelled thread cannot run with our static unwinder.
set(threaded Concurrency*:Events*:Srq*:Atomics*:TransferRc*:Retries*-*Cancelled*)
add_sanitized_suite(thread verbs.shared ${threaded} ${one_host} ${uroce} run --memory share)
add_sanitized_suite(thread verbs.copied ${threaded} ${one_host} ${uroce} run)
add_sanitized_suite(thread verbs.wire ${threaded} ${one_host} ${uroce} run --transport wire)
add_sanitized_suite(thread wire.load Load.QpsOfDifferent*:Load.ABurst* ${two_hosts} ${on_net0})
add_sanitized_suite(thread host.pages Pages.StayPutWhile* ${one_host} ${uroce} run)
add_sanitized_suite(thread diagnostics.shared *-Stale* ${one_host} ${uroce} run)
foreach(transport auto wire)
  # To destroy a channel under a waiting thread is a race that its test makes on purpose.
  add_sanitized_suite(thread cm.${transport} *-*Cancelled*:*AsItsChannelIsDestroyed* ${one_host} ${uroce} run --transport ${transport})
  add_sanitized_suite(thread reliability.${transport} Kills*:Life.*Thread* ${one_host} ${uroce} run --transport ${transport})
endforeach()
