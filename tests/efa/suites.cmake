# The tests of the efa profile.
file(GLOB sources CONFIGURE_DEPENDS efa/*.cpp)
add_executable(efa_tests ${sources})
target_link_libraries(efa_tests PRIVATE test_support ${CMAKE_DL_LIBS})
target_include_directories(efa_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)  # For the layouts of libefa's structures and rings.
target_precompile_headers(efa_tests REUSE_FROM test_support)

set(as_efa ${uroce} run --profile efa)
set(srd_traffic Transfer*:Errors*)
add_suite(efa.shared * ${one_host} ${as_efa})
add_suite(efa.hosts *-Device* ${two_hosts} ${as_efa} --netdev net0)
add_plain_suite(efa.wire *-Device* ${one_host} ${as_efa} --transport wire)
add_plain_suite(efa.users ${srd_traffic} env TEST_USERS=1 ${as_efa})
add_plain_suite(efa.loss-5 ${srd_traffic} ${two_hosts} --loss 5 ${as_efa} --netdev net0)
add_suite(efa.faults Transfer* ${one_host} ${as_efa} ${weather})
add_plain_suite(efa.chaos ${srd_traffic}:Datagrams* ${one_host} ${as_efa} --chaos --seed 1)
add_plain_suite(efa.strict ${srd_traffic}:Datagrams* env UROCE_PROFILE=efa UROCE_BREAK_ON=${races} ${strictly})
add_sanitized_suite(thread efa.shared Transfer* ${one_host} ${as_efa})
add_sanitized_suite(thread efa.hosts Transfer* ${two_hosts} ${as_efa} --netdev net0)
