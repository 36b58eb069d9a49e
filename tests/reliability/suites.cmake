# Crashes, the life of processes, locked-down hosts and the model.
find_package(rapidcheck REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS reliability/*.cpp)
add_executable(reliability_tests ${sources})
target_link_libraries(reliability_tests PRIVATE cm_support rapidcheck)
target_precompile_headers(reliability_tests REUSE_FROM test_support)

add_suite(reliability.shared *-Users*:Privileged*:Model.ASample* ${one_host} TEST_KEEP_CAPABILITIES=1 ${uroce} run)
add_suite(reliability.copied Kills*:Model.Agrees*:Stopped*:Counters* ${one_host} ${uroce} run --memory copy)
# The model wants requests to a failed QP to give up soon.
add_suite(reliability.wire-model Model.Agrees* ${one_host} ${uroce} run --transport wire --set min_ack_timeout_ms=0)
# Under the sanitizer and short of a core, one test takes longer than a process may live.
set_tests_properties(reliability.wire-model.address PROPERTIES RUN_SERIAL ON)
add_suite(reliability.wire Kills*:Life*:Exhaustion*:Protection*Sleeps:Closing*-*PeerId ${one_host} ${uroce} run --transport wire)
# As the real root, where there is one, since a user namespace has no second user.
add_suite(reliability.users Users* ${uroce} run)
# Nor may a user namespace lock memory or raise a priority.
add_suite(reliability.privileged Privileged* ${uroce} run)
# A sanitizer has an allocator of its own.
foreach(allocator jemalloc.so.2 tcmalloc_minimal.so.4)
  string(REGEX MATCH "^[a-z]+" name ${allocator})
  add_plain_suite(reliability.${name} Life.Registered* ${one_host} LD_PRELOAD=lib${allocator} TEST_ALLOCATOR=${name} ${uroce} run)
endforeach()
add_script(locked-down memory)
