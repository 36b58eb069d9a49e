# The tests of librdmacm.
find_library(RDMACM_LIBRARY rdmacm REQUIRED)
add_library(cm_support STATIC cm/peer.cpp)
target_link_libraries(cm_support PUBLIC test_support ${RDMACM_LIBRARY})
target_precompile_headers(cm_support REUSE_FROM test_support)
add_executable(cm_tests cm/addresses.cpp cm/allowances.cpp cm/connections.cpp cm/datagrams.cpp cm/iwarp.cpp cm/lives.cpp)
target_link_libraries(cm_tests PRIVATE cm_support)
target_precompile_headers(cm_tests REUSE_FROM test_support)

target_link_libraries(wire_tests PRIVATE cm_support)
target_sources(unit_tests PRIVATE cm/simulation.cpp ${PROJECT_SOURCE_DIR}/src/cm/protocol.cpp)
target_include_directories(unit_tests PRIVATE $<TARGET_PROPERTY:uroce_cm,INTERFACE_INCLUDE_DIRECTORIES>)

add_suite(cm.memory * ${one_host} ${uroce} run)
add_suite(cm.wire *-Lives.TenThousand* ${one_host} ${uroce} run --transport wire)
add_suite(cm.ipv4 *-Lives.TenThousand* ${two_hosts} ${on_net0})
# Each user has their own ports and multicast groups.
add_suite(cm.users *-Lives.TenThousand*:Addresses.APortIsTaken*:Groups* env TEST_USERS=1 ${uroce} run)
add_suite(cm.ipv6 Connections*:Lookups* ${two_hosts} env TEST_ADDRESS=2001:db8::1 ${on_net0})
add_suite(cm.loopback-ipv6 Connections*:Lookups* ${one_host} TEST_ADDRESS=::1 ${uroce} run)
foreach(network memory ipv4)
  add_script(cm ${network})
endforeach()
add_script(cm-capture ipv4)
