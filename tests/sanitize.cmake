# A build of uroce with sanitizers. Its `uroce run` preloads their runtime, so the usual test programs and stock
# programs serve.
if(UROCE_SANITIZE STREQUAL address)
  # With clang, for the fuzzers' coverage.
  set(checks -fsanitize=address,undefined -fno-sanitize=vptr)  # That check fails when descriptors run out.
  set(runtime libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so)
  add_compile_options(-fno-sanitize-recover=all -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp
                      -D_GLIBCXX_ASSERTIONS)
  add_link_options(-shared-libsan)
else()
  # With gcc, since the shared runtime of clang 14 crashes as it loads.
  set(checks -fsanitize=thread)
  set(runtime libtsan.so)
  add_compile_options(-Wno-tsan)
endif()
add_compile_options(${checks} -O1 -g1 -DUROCE_SANITIZE_${UROCE_SANITIZE})

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${runtime}
                OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(runtime_folder ${runtime} DIRECTORY)
add_link_options(${checks} LINKER:-rpath,${runtime_folder})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${UROCE_LIBRARIES})
file(CREATE_LINK ${runtime} ${PROJECT_BINARY_DIR}/${UROCE_LIBRARIES}/liburoce-sanitizer.so SYMBOLIC)
set_property(GLOBAL APPEND PROPERTY preloaded "\"liburoce-sanitizer.so\"")
