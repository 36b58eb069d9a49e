load common

# Without optimisation, where the headers' inline functions have frames of their own.
setup_file() {
  export SCENES=$BATS_FILE_TMPDIR/scenes
  gcc -g -O0 "$BATS_TEST_DIRNAME/scenes.c" -o "$SCENES" -lrdmacm -libverbs -pthread
}

# play OPTION... -- NAME [COUNT]
play() {
  local words=()
  while [ "$1" != -- ]; do words+=("$1") && shift; done
  alone uroce run "${words[@]}" -- "$SCENES" "${@:2}"
}

# How an explanation names the line that posts.
# shellcheck disable=SC2034 # The tests use it.
THE_POST="scenes.c:$(grep -n 'The post' "$BATS_TEST_DIRNAME/scenes.c" | cut -d : -f 1))"
