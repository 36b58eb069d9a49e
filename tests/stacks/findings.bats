# From a finding to the line that has the bug.
# shellcheck disable=SC2016 # Some commands are expanded by the shell that runs them.
load scenes

@test "a site is the program's line, never verbs.h" {
  for how in "-- overrun" "--strict -- reuse" "--strict -- lost_peer"; do
    # shellcheck disable=SC2086
    run play $how
    [[ $output == *"posted at post+0x"*"$THE_POST"* && $output != *verbs.h* ]]
  done
  run -0 play -- lost_peer
  [[ $output == *"posted at a line that --backtrace would name"* && $output != *verbs.h* ]]
}

@test "--backtrace prints the whole stack, and for a request the one that posted it" {
  run -0 play --backtrace -- two_places
  [[ $output == *"#0 first_probe+"*"#1 two_places+"*"#2 main+"*"#0 second_probe+"* && $output != *"#3"* ]]
  run -0 play --backtrace -- lost_peer
  [[ $output == *"posted at post+"*"#0 post+"*"$THE_POST"*"#1 lost_peer+"*"#2 main+"* ]]
  run -3 play --backtrace --strict -- reuse
  [[ $output == *"#1 reuse+"* ]]
}

@test "Rust's names are demangled" {
  run -0 play --backtrace -- rust
  [[ $output == *"#1 <transfer::Pair<T> as core::ops::Drop>::drop+0x"*"#2 <transfer::Pair as core::ops::Drop>::drop+0x"* ]]
}

@test "--break-on stops a debugger in the call that broke the rule" {
  run -0 alone uroce run --break-on port-number -- gdb -q -batch -ex run -ex bt --args "$SCENES" two_places
  [[ $output == *SIGTRAP*ibv_query_port*first_probe* ]]
  run -133 play --break-on any -- overrun
  run -0 play --break-on leak -- overrun
  run -0 play --break-on any --allow key-range -- overrun
}

@test "and for a request that fails later, in the thread that posted it" {
  run -0 play --break-on peer-absent -- trapping
  [ "$(grep -c "trapped in the" <<<"$output")" = 1 ]
  [[ $output == *"trapped in the other thread"* ]]
}

@test "explanations name the value, where it came from, and a fix that applies" {
  run -0 --separate-stderr play --devices 2 -- misuses
  local qp=$output said=${stderr:?}
  [[ $said == *"this CQ is still used by $qp"$'\n'"  on device uroce1"* ]]
  [[ $said == *"is read-only, and access has IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE"*"fix: leave out"* ]]
  [[ $said == *"ibv_advise_mr returned ENOENT"*"registered without IBV_ACCESS_ON_DEMAND"* ]]
  [[ $said == *"gid-family"*"fix: have the peer give an IPv4"* && $said != *"would work"* ]]
  [[ $said == *"foreign-object"*" of uroce1, where this call is on "*" of uroce0"* ]]
  [[ $said =~ stale-object\]:\ ibv_post_send[^$'\n']*the\ QP\ 0x[0-9a-f]{4,}\ at\ [^$'\n']*was\ destroyed ]]
  [[ $said == *'`ulimit -n` is 3'*'fix: raise `ulimit -n`'* ]]
  run -0 play --devices 2 -- overrun
  [[ $output == *"its peer is on device uroce1"$'\n'*"  on device uroce0"* ]]
}

@test "those of librdmacm name its calls" {
  run -142 play -- cm_misuses
  [[ $output == *"rnr_retry is 0, from the rnr_retry_count of the peer's rdma_accept; the 7 that this side passed is for the peer"* ]]
  [[ $output == *"events-unacknowledged"*"fix: pass each of them to rdma_ack_cm_event"* ]]
}

@test "on the wire, the requester learns the responder's reason, and the time that it allowed" {
  run -0 play --transport wire -- overrun
  grep -A 3 remote-error <<<"$output" | xargs -0 | tr -d '\n' | grep 'and says: .key-range. .* 4 bytes past it.*fix: keep address'
  run -0 play --transport wire --set linger_ms=0 -- lost_peer
  [[ $output == *"it answered earlier"*"the ACK timeout is 12, which allows each 16.78 ms"*"fix: see whether the peer's process"* ]]
  [[ $output != *PSN* ]]
  run -1 play --fault delay:time=500ms -- traffic
  [[ $output == *"--fault delay:time=500ms"*"and retry_cnt is 3: 67.11 ms in all"*"fix: raise the QP's timeout"* ]]
}

@test "a leaked rdma_cm_id is a leak" {
  run -3 play --strict -- leaked_id
  [[ $output == *"warning[leak]"*"1 rdma_cm_id"*"created at leaked_id+"* ]]
}

@test "a port that is to go down at once is down when the device has opened" {
  run -0 alone uroce run --quiet --fault port-down -- sh -c 'for _ in $(seq 40); do $SCENES port_state; done'
  [ "$(uniq -c <<<"$output" | xargs)" = "40 down" ]
}

@test "a process that is killed while it explains has its message in the report" {
  # gdb stops it as the search for the line begins, which is the slow part.
  alone uroce run --report report.json -- gdb -q -batch -ex 'set breakpoint pending on' -ex 'break dladdr1' -ex run -ex kill \
    --args "$SCENES" two_places
  [ "$(jq -r '.findings[] | .message + .site' report.json)" = "ibv_query_port returned EINVAL: the port is 9, phys_port_cnt is 1" ]
}

@test "valgrind finds no leak in a program that exits with its device open" {
  for transport in auto wire; do
    run -0 alone uroce run --transport $transport -- valgrind -q --leak-check=full --error-exitcode=9 "$SCENES" connect_both
  done
}

@test "a profile cannot crash the launcher, or steer the terminal" {
  /usr/bin/python3 -c 'print("a." * 200000 + "a = 1")' >deep.toml
  SECONDS_ALLOWED=5 run -125 limited uroce run --profile deep.toml -- true
  [[ $output == *"deep.toml has 200000 dots"*"the limit is 4096" ]]
  printf '"\\u001b[2Jkey\\u009b" = 1\n' >escape.toml
  run -125 limited uroce profile show escape.toml
  [[ $output == *'\x1b[2Jkey\x9b'* ]]
  printf 'hca_id:\t\033[2Jname\n\tfw_ver:\t1.\033[2J\n\tboard_id:\t\033[2J\n\tvendor_id:\t0x02c9\n\tmax_qp:\t9\n\tmax_sge:\t\033[2J\n' >paste.txt
  printf 'summary = "\\u001b[2J"\n' >summary.toml
  for command in "import paste.txt" "show paste.txt" "show summary.toml" "diff generic summary.toml"; do
    # shellcheck disable=SC2086
    run limited uroce profile $command
    [[ -n $output && $output != *$'\033'* ]]
  done
}

@test "top keeps its rates and errors on a narrow screen" {
  for columns in 110 80; do
    run -0 alone bash -c 'uroce run -- $SCENES traffic 999999999 &
      tmux -S socket new-session -d -x $0 -y 20 "uroce top --interval 0.1"
      until tmux -S socket capture-pane -p | grep -A 1 STATE | grep -B 1 " RTS .*[0-9][kM] "; do sleep 0.05; done
      tmux -S socket kill-server; kill $!' $columns
    [[ ${lines[0]} == *QP*STATE*MSG/s*B/s*RNR*RESENT ]]
  done
}
