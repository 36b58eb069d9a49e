# The commands that look at running programs, and at the machine.
# shellcheck disable=SC2016 # The commands are expanded by the shell that runs them.
load examples

# beside_traffic SCRIPT: runs it while a pingpong goes on. $server and $client are its processes.
beside_traffic() {
  alone bash -ec '
    "$UROCE" run -- ibv_rc_pingpong -g 1 -e -n 999999999 -s 65536 >server.log 2>&1 &
    server=$!
    until [ -n "$(ss -Hltn)" ]; do sleep 0.02; done
    "$UROCE" run -- ibv_rc_pingpong -g 1 -e -n 999999999 -s 65536 localhost >client.log 2>&1 &
    client=$!
    until "$UROCE" stat --json | grep -q "\"messages_sent\": [1-9]"; do :; done
    '"$1"
}

@test "stat shows each process and QP, and a stopped process does not hold it up" {
  run -0 alone "$UROCE" stat
  [[ $output == "No process"* ]]
  run -0 beside_traffic '"$UROCE" stat --json >stat.json; "$UROCE" stat; kill -STOP $server; "$UROCE" stat'
  [[ $output == *"ibv_rc_pingpong (generic)"*"qp 1/32768"*"RC   RTS   0x"*"@::ffff:127.0.0.1"*"memory copied"*"/500"* ]]
  [[ $output == *"does not answer; it may be stopped"* ]]
  [ "$(json stat.json '[p["qps"][0]["peer"]["qpn"] for p in it["processes"]] == [p["qps"][0]["qpn"] for p in it["processes"]][::-1]')" = True ]
  [ "$(json stat.json 'it["processes"][0]["qps"][0]["counters"]["bytes_sent"] % 65536')" = 0 ]
}

@test "the port's counters add up the traffic of other processes" {
  run -0 beside_traffic '
    "$UROCE" inject --pid $client rnr:time=1min >/dev/null
    until "$UROCE" stat | grep -q "fired 1"; do :; done
    "$UROCE" stat --json >stat.json
    "$UROCE" run -- cat /sys/class/infiniband/uroce0/ports/1/counters/port_{xmit,rcv}_{data,packets}'
  sent=$(json stat.json 'sum(p["qps"][0]["counters"]["bytes_sent"] for p in it["processes"])')
  [ "${lines[*]}" = "$((sent / 4)) $((sent / 1024)) $((sent / 4)) $((sent / 1024))" ]
}

@test "top shows rates in a real terminal, and gives the terminal back" {
  run -0 beside_traffic '
    tmux() { command tmux -S "$PWD/tmux" "$@"; }
    screen() { until tmux capture-pane -p | grep -E "$1"; do sleep 0.05; done; }
    SHELL=/bin/sh tmux new-session -d -x 150 -y 20 "\"$UROCE\" top --interval 0.1; echo ended \$?; sleep 60"
    screen "RTS .* [0-9.]+[MG] +[0-9.]+k? +[0-9.]+[kMG] "
    kill $server $client
    screen "No process"
    tmux send-keys q
    screen "^ended 0"
    tmux capture-pane -p | grep -c "uroce top" || true'
  [ "${lines[-1]}" = 0 ]
  run -125 uroce top
  [[ $output == *"needs a terminal"* ]]
}

@test "inject reaches a running program, also in shared memory" {
  run -0 beside_traffic '
    "$UROCE" inject --pid $client --seed 1 drop:rate=5%
    until "$UROCE" stat | grep -Eq "fired [1-9][0-9]"; do :; done
    "$UROCE" inject --clear
    "$UROCE" inject --pid $client port-down
    wait -n $client $server || "$UROCE" stat' # Whichever sends next fails.
  grep -q "drop:rate=5%: it hit request" client.log
  grep -qF "error[port-down]" client.log server.log
  grep -q "transport retry counter exceeded" client.log server.log
  run -1 alone "$UROCE" inject port-down
  [[ $output == *"no process"* ]]
}

@test "doctor passes its self-test, and says what is missing" {
  run -0 alone setpriv --bounding-set=-all "$UROCE" doctor
  [[ $output == *"limited  raw frames"*CAP_NET_RAW*"ok       self-test in shared memory"*"ok       self-test over UDP"* ]]
  run -1 alone prlimit --fsize=1000000 "$UROCE" doctor
  [[ $output == *"FAILED   self-test"*"ulimit -f"* ]]
}
