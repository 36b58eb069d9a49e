load common

# each "TEST..." ARG...: every run must end in a line of figures.
each() {
  local tests=$1 name count
  shift
  for name in $tests; do
    # Both ends spin, so where they share a core each round trip takes a time slice.
    if [[ $name == *_lat ]]; then count=(-n 20); else count=(-n 200); fi
    # Newer versions refuse an option that is given twice.
    if [[ " $* " == *" -n "* ]]; then count=(); fi
    hurried pair "ib_$name" -F -x "$(gid)" "${count[@]}" "$@"
    has_figures
  done
}

@test "default options" {
  each "send_lat write_lat read_lat atomic_lat send_bw write_bw read_bw atomic_bw"
}

@test "all sizes" {
  each "send_lat write_lat read_lat send_bw write_bw read_bw" -a -n 5
}

@test "both directions" {
  each "send_bw write_bw read_bw atomic_bw" -b
}

@test "four QPs" {
  each "send_bw write_bw read_bw atomic_bw" -q 4
}

@test "512 QPs" {
  each write_bw -q 512 -n 5
}

@test "UC" {
  each "send_lat write_lat" -c UC
  each "send_bw write_bw" -c UC -n 1000
}

@test "UD" {
  each "send_lat send_bw" -c UD -n 1000
}

@test "XRC" {
  each "send_lat write_lat read_lat atomic_lat send_bw write_bw read_bw atomic_bw" -c XRC
}

@test "an SRQ" {
  each "send_lat send_bw" --use-srq
}

@test "on-demand paging" {
  each "send_lat write_lat read_lat send_bw write_bw read_bw" --odp
}

@test "completion events" {
  each "send_lat read_lat" -e
}
