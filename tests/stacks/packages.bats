# The packages, and what they hold besides the device. fresh-debian installs the .deb.
load common

setup_file() {
  export PACKAGES=$BATS_FILE_TMPDIR MOVED="$BATS_FILE_TMPDIR/moved here"
  cpack --config "$BUILD_DIR/CPackConfig.cmake" -B "$PACKAGES" >/dev/null
  mkdir "$MOVED"
  tar -xf "$PACKAGES"/uroce-*.tar.gz -C "$MOVED" --strip-components 1
  gcc "$BATS_TEST_DIRNAME/transfer.c" -o "$PACKAGES/transfer" -lrdmacm -libverbs
}

commands() {
  uroce --help | sed -n '/^Subcommands:/,/^$/ s/^  \([a-z]\+\) .*/\1/p'
}

options_of() {
  uroce "$1" --help | grep -Eo '^  --[a-z-]+' | xargs
}

# completions WORD...: for the last word.
completions() {
  # shellcheck source=/dev/null
  . "$MOVED/share/bash-completion/completions/uroce"
  COMP_WORDS=(uroce "$@") COMP_CWORD=$#
  _uroce uroce
  echo "${COMPREPLY[*]}"
}

@test "the .deb leaves rdma-core alone, and needs no part of it" {
  dpkg-deb --fsys-tarfile "$PACKAGES"/uroce_*.deb | tar -t | grep -v '/$' >files
  grep -qx ./usr/lib/uroce/libibverbs.so.1 files
  run -1 grep -Ev '^./usr/(bin/uroce|(lib|lib/cmake|share/doc)/uroce(-preload)?/.*|share/man/man1/uroce.1|share/.*/completions/uroce)$' files
  run -0 dpkg-deb --field "$PACKAGES"/uroce_*.deb Depends Conflicts Replaces Provides
  [[ $output == *libisal2* && $output != *verbs* && $output != *rdma* ]]
  dpkg-deb --control "$PACKAGES"/uroce_*.deb control
  run -1 grep -rE "dpkg-divert|update-alternatives|ld.so" control
  [ "$(uroce --version)" = "uroce $(dpkg-deb --field "$PACKAGES"/uroce_*.deb Version)" ]
}

@test "the tarball works wherever it is unpacked" {
  for transport in auto wire; do
    run -0 alone "$MOVED/bin/uroce" run --require-traffic --transport "$transport" -- "$PACKAGES/transfer"
  done
}

@test "the man page is well formed, and has every command and option" {
  MANWIDTH=100 man --warnings -l "$MOVED/share/man/man1/uroce.1" >page 2>warnings
  [ ! -s warnings ]
  [ "$(commands | wc -l)" -ge 4 ]
  for command in $(commands); do
    grep -qx " *uroce $command" page
    for option in $(options_of "$command"); do grep -qe "^ *$option" page; done
  done
  uroce --help | grep -q "^  uroce run -- ibv_devinfo"
}

@test "completion offers commands, options and values" {
  [ "$(completions '')" = "$(commands | xargs)" ]
  [ "$(completions run -)" = "--help $(options_of run)" ]
  [ "$(completions profile d)" = diff ]
  [ "$(completions run --quiet --profile ml | tr ' ' '\n' | sort | xargs)" = "mlx5 mlx5-ib" ]
  [ "$(completions run --memory '')" = "auto copy share" ]
  [ "$(completions env --format g)" = github ]
  [ "$(completions run --quiet --tra)" = "--transport --trace" ]
  [ -z "$(completions run -- ls --tra)" ]
}

@test "a CMake project runs its tests under uroce" {
  cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.18)
project(user C)
enable_testing()
find_package(uroce 0.1 REQUIRED)
add_executable(transfer ${SOURCE})
target_link_libraries(transfer rdmacm ibverbs)
uroce_add_test(NAME target OPTIONS --require-traffic COMMAND transfer)
uroce_add_test(NAME idle OPTIONS --require-traffic COMMAND ibv_devices)
uroce_add_test(NAME words COMMAND sh -c [[printf '%s|' "$PWD" "$@"]] - "" "a;b" [[${c} "d"]] WORKING_DIRECTORY /usr)
END
  cmake -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$MOVED" -DSOURCE="$BATS_TEST_DIRNAME/transfer.c"
  cmake --build build
  run ! alone ctest --test-dir build --verbose
  [[ $output =~ target\ \.+\ +Passed && $output =~ idle\ \.+\*+Failed ]]
  # shellcheck disable=SC2016 # It must not be expanded.
  [[ $output == *'/usr||a;b|${c} "d"|'* ]]
}

@test "the RPM neither provides nor needs rdma-core's libraries, and owns no folder of the system's" {
  rpm -qlp "$PACKAGES"/uroce-*.rpm >files
  grep -qx /usr/lib/uroce/libibverbs.so.1 files
  run -1 grep -v uroce files
  run -0 rpm -qp --provides --requires "$PACKAGES"/uroce-*.rpm
  [[ $output == *libc.so.6* && $output != *verbs* && $output != *rdma* ]]
}

@test "the GitHub Action's script puts a tarball's uroce on the PATH" {
  script=$(sed '1,/run: |/d' "$ROOT/packaging/action/action.yml")
  TARBALL=$(echo "$PACKAGES"/uroce-*.tar.gz) RUNNER_TEMP=$PWD GITHUB_PATH=path bash -eo pipefail -c "$script"
  run -0 alone "$(<path)/uroce" run --require-traffic -- "$PACKAGES/transfer"
}

@test "with dnf, the missing packages are installed by their names there; with neither, CMake names what is missing" {
  mkdir bin
  ln -s /usr/bin/{env,bash} bin
  printf '#!/bin/sh\nexec "$@"\n' | install /dev/stdin bin/sudo
  PATH=$PWD/bin run -1 "$ROOT/scripts/install-packages" build
  [[ $output == "Install CMake, Ninja and"* ]]
  # shellcheck disable=SC2016 # The stand-ins expand them.
  printf '#!/bin/sh\n[ "$3" != fmt-devel ] && [ "$3" != perftest ]\n' | install /dev/stdin bin/rpm
  printf '#!/bin/sh\necho dnf "$@"\n' | install /dev/stdin bin/dnf
  PATH=$PWD/bin run -0 "$ROOT/scripts/install-packages" build demo
  [ "${lines[-1]}" = "dnf install -y -q fmt-devel perftest" ]
  run -1 cmake -S "$ROOT" -B lacking -DCMAKE_DISABLE_FIND_PACKAGE_{fmt,CLI11}=ON
  [[ $output == *"Install the development files of: {fmt}, CLI11"* ]]
}
