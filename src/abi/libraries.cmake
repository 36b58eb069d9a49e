# The objects that `uroce run` preloads, and the programs beside them.

function(uroce_library target name)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${name}
                                             BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  # The program may bring a newer C++ runtime than the system's, so ours is linked in and hidden.
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc
                      LINKER:--exclude-libs,ALL,--gc-sections,--no-undefined,-z,nodelete,-z,now)
endfunction()

# `link` is a second name that no other package has; see src/cli/environment.cpp.
function(uroce_preloaded target name link)
  uroce_library(${target} ${name} ${ARGN})
  add_custom_command(TARGET ${target} POST_BUILD
                     COMMAND ${CMAKE_COMMAND} -E create_symlink ${name} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${link})
  set_property(GLOBAL APPEND PROPERTY preloaded "\"${link}\"")
endfunction()

foreach(number RANGE 17 128)
  string(APPEND PRIVATE_NODES "IBVERBS_PRIVATE_${number} {};\n")
  string(APPEND registrations "UROCE_DOES_NOTHING(verbs_register_driver_${number})\n")
endforeach()
configure_file(abi/ibverbs/libibverbs.map.in ${generated}/libibverbs.map @ONLY)
file(CONFIGURE OUTPUT ${generated}/driver_registrations.inc CONTENT "${registrations}")

uroce_preloaded(verbs_library libibverbs.so.1 liburoce-verbs.so)
target_link_libraries(verbs_library PRIVATE uroce_ibverbs)
target_link_options(verbs_library PRIVATE LINKER:--version-script=${generated}/libibverbs.map,-Bsymbolic-functions)
set_property(TARGET verbs_library PROPERTY LINK_DEPENDS ${generated}/libibverbs.map)

uroce_preloaded(alias_library libibverbs.so liburoce-alias.so abi/interposer/alias.cpp)
target_link_options(alias_library PRIVATE LINKER:--no-as-needed)
target_link_libraries(alias_library PRIVATE verbs_library)

target_link_libraries(verbs_library PRIVATE uroce_rdmacm)

set(rsockets rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom rrecvmsg rsend rsendto rsendmsg rread
    rreadv rwrite rwritev rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl riomap riounmap riowrite)
set(repolls repoll_create repoll_ctl repoll_wait)
foreach(name IN LISTS rsockets repolls)
  string(APPEND refusals "UROCE_RSOCKET(${name})\n")
endforeach()
file(CONFIGURE OUTPUT ${generated}/rsockets.inc CONTENT "${refusals}")
configure_file(abi/rdmacm/library/librdmacm.map.in ${generated}/librdmacm.map @ONLY)

uroce_preloaded(cm_library librdmacm.so.1 liburoce-cm.so abi/rdmacm/library/exports.cpp)
target_link_libraries(cm_library PRIVATE verbs_library)
target_include_directories(cm_library PRIVATE $<TARGET_PROPERTY:uroce_rdmacm,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_options(cm_library PRIVATE LINKER:--version-script=${generated}/librdmacm.map)
set_property(TARGET cm_library PROPERTY LINK_DEPENDS ${generated}/librdmacm.map)

add_executable(uroce-self-test cli/self_test/main.cpp)
target_link_libraries(uroce-self-test PRIVATE cm_library verbs_library)
target_link_options(uroce-self-test PRIVATE -static-libstdc++ -static-libgcc)
set_target_properties(uroce-self-test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

uroce_preloaded(cm_alias_library librdmacm.so liburoce-cm-alias.so abi/interposer/alias.cpp)
target_link_options(cm_alias_library PRIVATE LINKER:--no-as-needed)
target_link_libraries(cm_alias_library PRIVATE cm_library)

target_link_libraries(verbs_library PRIVATE uroce_efa)
uroce_preloaded(efa_library libefa.so.1 liburoce-efa.so abi/efa/library/exports.cpp)
target_link_libraries(efa_library PRIVATE verbs_library)
target_include_directories(efa_library PRIVATE $<TARGET_PROPERTY:uroce_efa,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_options(efa_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/abi/efa/library/libefa.map)
set_property(TARGET efa_library PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/abi/efa/library/libefa.map)

target_link_libraries(verbs_library PRIVATE uroce_mlx5)
uroce_preloaded(mlx5_library libmlx5.so.1 liburoce-mlx5.so abi/mlx5/library/exports.cpp)
target_link_libraries(mlx5_library PRIVATE verbs_library)
target_include_directories(mlx5_library PRIVATE $<TARGET_PROPERTY:uroce_mlx5,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_options(mlx5_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/abi/mlx5/library/libmlx5.map)
# Link-time optimisation would lose its .symver.
set_target_properties(mlx5_library PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/abi/mlx5/library/libmlx5.map
                      INTERPROCEDURAL_OPTIMIZATION_RELEASE OFF INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO OFF)
uroce_preloaded(mlx5_alias_library libmlx5.so liburoce-mlx5-alias.so abi/interposer/alias.cpp)
target_link_options(mlx5_alias_library PRIVATE LINKER:--no-as-needed)
target_link_libraries(mlx5_alias_library PRIVATE mlx5_library)

set(parts close directories exit files loading madvise memory_sanitizer private_copies stand_in status virtual_path walks)
list(TRANSFORM parts PREPEND abi/interposer/)
list(TRANSFORM parts APPEND .cpp)
uroce_preloaded(interposer_library liburoce-interposer.so.1 liburoce-interposer.so ${parts})
# Its last calls must be jumps, and a sanitizer's runtime calls it before it can run instrumented code.
set_source_files_properties(abi/interposer/loading.cpp PROPERTIES COMPILE_OPTIONS
                            "-O2;-foptimize-sibling-calls;-fno-sanitize=all;-fno-stack-protector")
# ThreadSanitizer calls sigaction before it can run instrumented code.
if(NOT UROCE_SANITIZE STREQUAL thread)
  target_sources(interposer_library PRIVATE abi/interposer/signals.cpp)
endif()
target_link_libraries(interposer_library PRIVATE verbs_library ${CMAKE_DL_LIBS})
file(CONFIGURE OUTPUT ${generated}/interposer.map CONTENT "{ local: _Z*; };")
target_link_options(interposer_library PRIVATE LINKER:--version-script=${generated}/interposer.map,-Bsymbolic-functions)
foreach(twin open64=open openat64=openat __open64_2=__open_2 __openat64_2=__openat_2 fopen64=fopen freopen64=freopen
             stat64=stat lstat64=lstat fstat64=fstat fstatat64=fstatat __xstat64=__xstat __lxstat64=__lxstat
             __fxstat64=__fxstat __fxstatat64=__fxstatat _Exit=_exit eaccess=euidaccess readdir64=readdir
             readdir64_r=readdir_r scandir64=scandir scandirat64=scandirat glob64=glob ftw64=ftw nftw64=nftw)
  target_link_options(interposer_library PRIVATE LINKER:--defsym=${twin})
endforeach()

# Only --strict preloads it, so that no other run pays for a detour in each free.
uroce_library(strict_library liburoce-strict.so abi/interposer/memory_losses.cpp)
target_compile_options(strict_library PRIVATE -fno-sanitize=all)
target_link_libraries(strict_library PRIVATE verbs_library ${CMAKE_DL_LIBS})
target_link_options(strict_library PRIVATE LINKER:--version-script=${generated}/interposer.map,--defsym=mmap64=mmap)

add_executable(write_tree abi/interposer/write_tree.cpp)
set_target_properties(write_tree PROPERTIES OUTPUT_NAME uroce-write-tree BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN
                                            RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_link_options(write_tree PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections)
target_link_libraries(write_tree PRIVATE verbs_library)
set_target_properties(interposer_library strict_library PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE OFF
                      INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO OFF)
foreach(target interposer_library strict_library write_tree)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()

if(NOT UROCE_SANITIZE)
  set(suppressions "# ThreadSanitizer sees this library's calls of memcpy and malloc, but not its locks.\nrace:libibverbs.so.1\n")
endif()
file(CONFIGURE OUTPUT ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tsan.supp CONTENT "${suppressions}")

# LD_PRELOAD names the libraries through these links, one for each meaning of $LIB; src/cli/environment.cpp says why.
# Where a shell has expanded it, it means nothing.
set(links ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}-preload)
foreach(lib "" lib lib64 lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
  file(MAKE_DIRECTORY ${links}/${lib})
  file(RELATIVE_PATH back ${links}/${lib} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  file(CREATE_LINK ${back} ${links}/${lib}/uroce SYMBOLIC)
endforeach()
install(DIRECTORY ${links}/ DESTINATION ${UROCE_LIBRARIES}-preload)

install(DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ DESTINATION ${UROCE_LIBRARIES} USE_SOURCE_PERMISSIONS)

get_property(preloaded GLOBAL PROPERTY preloaded)
list(JOIN preloaded , preloaded)
target_compile_definitions(uroce_cli PRIVATE UROCE_PRELOADED=${preloaded})
