# The tests of explanations, --strict, --chaos and faults, and the examples that they run.
file(GLOB sources CONFIGURE_DEPENDS diagnostics/*.cpp)
add_executable(diagnostics_tests ${sources})
target_link_libraries(diagnostics_tests PRIVATE cm_support)
target_precompile_headers(diagnostics_tests REUSE_FROM test_support)
add_suite(diagnostics.shared *-Stale* ${one_host} ${uroce} run)
add_suite(diagnostics.wire Faults*:Strict*:Races*:Chaos*:Programs*:Explanations.AnEndless* ${one_host} ${uroce} run --transport wire)

# With the environment of --strict and no launcher, which would fail the command for its findings.
set(strictly ${one_host} sh -c "eval \"$(\"$0\" env --strict)\" && shift && exec \"$@\"" ${uroce})
add_suite(diagnostics.stale Stale* ${strictly})
add_suite(diagnostics.stale-wire Stale* env UROCE_TRANSPORT=wire ${strictly})

add_plain_suite(verbs.chaos ${all_but_counts} ${one_host} ${uroce} run --chaos --seed 1)
add_plain_suite(verbs.chaos-wire ${all_but_counts} ${one_host} ${uroce} run --chaos --seed 1 --transport wire)
# A race ends its test by SIGTRAP. Two tests use a READ's buffer on purpose when the specification leaves it undefined.
string(JOIN , races send-buffer-changed fetch-buffer-changed receive-buffer-changed remote-buffer-changed missing-fence
       unordered-access stale-registration lost-wakeup)
add_plain_suite(verbs.strict ${all_but_counts}:Errors.FailThenFlush*:ReadDepth.*OverButUnpolled
                env UROCE_BREAK_ON=${races} ${strictly})

set(weather --seed 1 --fault drop:rate=5% --fault duplicate:rate=5% --fault reorder:rate=5% --fault corrupt:rate=5%)
add_suite(verbs.faults Transfer.*/Rc:TransferRc*:Atomics* ${one_host} ${uroce} run ${weather})

function(add_example name source)
  add_executable(example_${name} ${PROJECT_SOURCE_DIR}/examples/${source}.cpp)
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  target_compile_options(example_${name} PRIVATE -g ${ARGN})
  target_link_libraries(example_${name} PRIVATE ${VERBS_LIBRARY})
endfunction()
add_example(overrun mistakes/overrun)
add_example(unsignalled mistakes/unsignalled -O0)
add_example(reuse mistakes/reuse)
add_example(fence mistakes/fence)
add_example(failover faults/failover)
add_example(cleanup faults/cleanup)
add_example(cleanup-planted faults/cleanup -DPLANTED)

foreach(name report races tools faults)
  add_script(${name} memory)
endforeach()
