# A build of uroce with clang's sanitizers. Its `uroce run` preloads their runtime, so the usual test programs and
# stock programs serve. The address build has UBSan too, and coverage for the fuzzers.
if(UROCE_SANITIZE STREQUAL address)
  set(checks -fsanitize=address,undefined)
  set(runtime asan)
  add_compile_options(-fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp -D_GLIBCXX_ASSERTIONS)
else()
  set(checks -fsanitize=thread)
  set(runtime tsan)
endif()
add_compile_options(${checks} -fno-sanitize-recover=all -O1 -gline-tables-only -DUROCE_SANITIZE_${UROCE_SANITIZE})

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.${runtime}-${CMAKE_SYSTEM_PROCESSOR}.so
                OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(runtime_folder ${runtime} DIRECTORY)
add_link_options(${checks} -shared-libsan LINKER:-rpath,${runtime_folder})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${UROCE_LIBRARIES})
file(CREATE_LINK ${runtime} ${PROJECT_BINARY_DIR}/${UROCE_LIBRARIES}/liburoce-sanitizer.so SYMBOLIC)
set_property(GLOBAL APPEND PROPERTY preloaded "\"liburoce-sanitizer.so\"")
