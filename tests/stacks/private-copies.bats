# Programs that bring or find a libibverbs of their own, and those that have another C library.
load common

setup_file() {
  cd "$BATS_FILE_TMPDIR" || return
  export HERE=$PWD STOCK
  STOCK=$(realpath "$(gcc -print-file-name=libibverbs.so)")
  cat >plugin.c <<'END'
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>
#ifdef EARLY
__attribute__((constructor))
#endif
void list(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  if (!devices || !devices[0]) return (void)puts("no device");
  printf("%s %d\n", ibv_get_device_name(devices[0]), access(devices[0]->ibdev_path, F_OK));
}
int main(void) { return list(), list(), 0; }
END
  cat >host.c <<'END'
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int main(int argc, char** argv) {
  const int mode = strstr(argv[2], "lazy") ? RTLD_LAZY : RTLD_NOW;
  void* library = strstr(argv[2], "apart") ? dlmopen(LM_ID_NEWLM, argv[1], mode)
                                           : dlopen(argv[1], mode | (strstr(argv[2], "deep") ? RTLD_DEEPBIND : 0));
  if (!library) return puts(dlerror()), 1;
  if (argc == 3) return 0;
  if (strcmp(argv[3], "list") == 0) {
    ((void (*)(void))dlsym(library, "list"))();
    return ((int (*)(void*))dlsym(library, "fflush"))(NULL);
  }
  char** (*list)(int*) = strcmp(argv[3], "dlsym") ? dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1")
                                                  : dlsym(library, "ibv_get_device_list");
  int count = 0;
  list(&count);
  return printf("%d devices\n", count), dlerror() != NULL;
}
END
  mkdir bundle
  gcc host.c -o host -Wl,-rpath,"$HERE/bundle"
  # As a wheel has it.
  cp "$STOCK" bundle/libibverbs-1a2b3c4d.so.1.14
  patchelf --set-soname libibverbs-1a2b3c4d.so.1.14 bundle/libibverbs-1a2b3c4d.so.1.14
  plugin() { gcc -shared -fPIC plugin.c -o "bundle/$1.so" "${@:2}" -Wl,-rpath,"$HERE/bundle"; }
  plugin plain -libverbs
  plugin bundled bundle/libibverbs-1a2b3c4d.so.1.14
  plugin hardened bundle/libibverbs-1a2b3c4d.so.1.14 -fno-plt -Wl,-z,now,-z,relro
  plugin early bundle/libibverbs-1a2b3c4d.so.1.14 -DEARLY
}

@test "a libibverbs that is opened by its path is ours, whatever its name" {
  cp "$STOCK" unrecognisable.so
  for how in "$STOCK plain dlsym" "$STOCK deep dlvsym" "$STOCK apart dlsym" "libibverbs-1a2b3c4d.so.1.14 deep dlvsym" \
    "./unrecognisable.so plain dlsym" "./unrecognisable.so deep dlsym"; do
    # shellcheck disable=SC2086
    run -0 alone uroce run --devices 3 -- "$HERE/host" $how
    [ "$output" = "3 devices" ]
  done
  run -1 alone uroce run -- "$HERE/host" /nowhere/libibverbs.so.1 plain
  [[ $output == *"No such file"* ]]
}

@test "so is a librdmacm" {
  run -0 alone uroce run -- /usr/bin/python3 -c 'import ctypes, os, sys
count = ctypes.c_int()
ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND).rdma_get_devices(ctypes.byref(count))
print(count.value)' "$(realpath "$(gcc -print-file-name=librdmacm.so)")"
  [ "$output" = 1 ]
}

@test "a plugin finds the device and its files, however it binds, and is found by its caller's RUNPATH" {
  for plugin in plain bundled hardened; do
    for how in plain deep deep-lazy; do
      run -0 alone uroce run -- "$HERE/host" $plugin.so $how list
      [ "$output" = "uroce0 0" ]
    done
  done
}

@test "one in a namespace of its own finds the device" {
  run -0 alone uroce run -- "$HERE/host" plain.so apart list
  [[ $output == "uroce0 "* ]]
}

@test "RTLD_NEXT still means the library after the caller" {
  for name in first second; do
    echo "#define _GNU_SOURCE
      #include <dlfcn.h>
      #include <stdio.h>
      int rand(void) { puts(\"$name\"); return ((int (*)(void))dlsym(RTLD_NEXT, \"rand\"))(); }" |
      gcc -shared -fPIC -x c - -o $name.so
  done
  echo 'int rand(void); int main(void) { return rand() < 0; }' | gcc -x c - -o caller
  run -0 alone env LD_PRELOAD="$PWD/first.so $PWD/second.so" uroce run -- ./caller
  [ "$output" = $'first\nsecond' ]
}

@test "what cannot be taken over is said once, with the fix" {
  gcc "$HERE/plugin.c" -o static -l:libibverbs.a -lnl-route-3 -lnl-3
  run -0 alone uroce run --profile mlx5 -- ./static
  [[ $output == *"note[private-library]"*libibverbs.a*"fix: link with the shared"* ]]
  [ "$(grep -c private-library <<<"$output")" = 1 ] && [ "$(grep -c 'no device' <<<"$output")" = 2 ]
  run -0 alone uroce run -- "$HERE/host" early.so deep
  [[ $output == *"note[private-library]"*"libibverbs-1a2b3c4d.so.1.14 was loaded under RTLD_DEEPBIND"* ]]
}

@test "a musl program starts, and what it starts has the device" {
  echo '#include <unistd.h>
    int main(int count, char** words) { return execvp(words[1], words + 1); }' | musl-gcc -x c - -o starter
  run -0 alone uroce run -- ./starter ibv_devices
  [[ $output == *uroce0* ]]
}
