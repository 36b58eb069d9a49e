# Explanations as users see them, the report, --strict and --require-traffic.
# shellcheck disable=SC2016 # Some commands are expanded by the shell that runs them.
load examples

@test "an explanation names the program's own line, also through the header's inline functions" {
  run -0 uroce run -- ./overrun
  [[ $output == *"error[key-range]"*"4 bytes past it"*"posted at main+0x"*"/overrun.cpp:6)"*"remote access error" ]]
  run -0 uroce run -- ./unsignalled
  [[ $output == *"error[send-queue-full]"*"16 are unsignalled"*"  at main+0x"*"/unsignalled.cpp:7)"* ]]
  run -1 uroce run -- ibv_rc_pingpong -r 99999
  [[ $output == *"  at ibv_rc_pingpong+0x"* ]]
}

@test "--strict exits 3 only if the command succeeds with findings" {
  run -0 uroce run -- ./reuse
  [ "$output" = "A arrived" ]
  run -3 uroce run --strict -- ./reuse
  [[ $output == *"warning[send-buffer-changed]"*"/reuse.cpp:8)"*"--strict found send-buffer-changed" ]]
  run -7 uroce run --strict -- sh -c './reuse; exit 7'
  run -0 uroce run --strict -- ./failover
  [ "$output" = "finished on uroce0" ]
  UROCE_STRICT=1 run -3 uroce run --quiet -- ./reuse
  [[ $output != *uroce:* ]]
}

@test "libraries that feel for limits neither flood nor fail --strict" {
  # libfabric 2 searches for the inline limit only if 256 bytes are refused.
  run -0 alone "$UROCE" run --strict --set max_inline_data=200 --report report.json -- fi_info -p verbs
  [ "$(json report.json 'it["findings"][0]["allowed_by"]')" = "known probing by libfabric" ]
  [[ $output == *"domain: uroce0"* && $output != *"uroce: "* ]]
}

@test "the report sums all processes, counts repeats, and keeps users' text as text" {
  run -0 uroce run --quiet --report report.json -- sh -c './failover; ./overrun; ./overrun' $'a"b\\\n\xff<&'
  [ "$(json report.json 'it["format"], it["processes"], it["exit_status"]')" = "1 3 0" ]
  [ "$(json report.json '[(f["rule"], f["severity"], f["count"]) for f in it["findings"]]')" = "[('key-range', 'error', 2)]" ]
  [ "$(json report.json '*(it["counters"][k] for k in ("messages_sent", "bytes_sent", "bytes_received", "packets_sent"))')" = "100 800 800 0" ]
  [ "$(json report.json 'it["command"][3] == "a\"b\\\n\ufffd<&"')" = True ]
  run -0 alone "$UROCE" run --report report.json -- "$UROCE" run --strict --transport wire -- ./failover
  [ "$(json report.json 'it["counters"]["messages_sent"], it["counters"]["packets_sent"] > 100')" = "100 True" ]
  [ -z "$(find . -name 'uroce-report-*')" ]
}

@test "the report has what a process did before it crashed, and the signal is passed on" {
  run -139 uroce run --report report.json --fault call:name=ibv_create_qp -- ./cleanup-planted
  [ "$(json report.json 'it["signal"], it["counters"]["faults_injected"], it["findings"][0]["rule"]')" = "11 1 fault-injected" ]
  run -137 alone "$UROCE" run --report report.json -- bash -c \
    'ibv_rc_pingpong -g 1 -n 999999999 & until ibv_rc_pingpong -g 1 -n 999999999 localhost 2>/dev/null; do :; done &
     until "$0" stat --json | grep -q "\"messages_sent\": [1-9]"; do :; done; kill -9 $(jobs -p) $$' "$UROCE"
  [ "$(json report.json 'it["counters"]["messages_sent"] > 0')" = True ]
}

@test "a signal for the launcher reaches the command" {
  run -9 uroce run --report report.json -- bash -c 'trap "exit 9" TERM; kill $PPID; for _ in {1..500}; do sleep 0.02; done'
}

@test "a report that cannot be written stops the run before it starts" {
  run -125 uroce run --report missing/report.json -- echo started
  [[ $output == *missing/report.json* && $output != *started* ]]
}

@test "--require-traffic catches a run in which nothing moved" {
  run -0 uroce run --require-traffic -- ./failover
  run -3 uroce run --require-traffic -- ibv_devinfo
  [[ $output == *"error[no-traffic]"*"1 process opened a device"* ]]
  run -3 uroce run --require-traffic -- env -i /bin/true
  [[ $output == *"no process opened a device"* ]]
}

@test "what --strict finds in the stock programs is true" {
  found() { cat server.log client.log | grep -o '^uroce: [a-z]*\[[a-z-]*' | cut -d [ -f 2 | sort -u | xargs; }
  export UROCE_STRICT=1
  # Each posts all of its receives into the buffer that it also sends from.
  run -1 pair ibv_rc_pingpong -g 1 -n 50
  [ "$(found)" = receives-overlap ]
  pair ib_read_bw -F -n 50 || [ "$(found)" = leak ]
}

@test "each rule is asserted by a test" {
  run -0 uroce explain
  [ "${#lines[@]}" -gt 100 ]
  untested=$(for id in "${lines[@]%% *}"; do
    grep -rqE "(expect|await)_[a-z_]*\((.* \? |.* : )?\"$id\"|\[$id\]|fails $id " "$BATS_TEST_DIRNAME/.." || echo "$id"
  done)
  echo "untested: $untested"
  [ -z "$untested" ]
}

@test "errno is set only where a rule is explained, or where the error is an answer" {
  cd "$BATS_TEST_DIRNAME/../../src"
  run -0 grep -rnE '\<errno = |return -?E[A-Z]+;' abi cm verbs --exclude-dir=interposer
  run -1 grep -Ev '^abi/(ibverbs/boundary\.cpp|rdmacm/boundary\.h):|errno = (saved_errno|error);|// An answer' <<<"$output"
}

@test "explain describes a rule, and docs/rules.md is its list" {
  run -0 uroce explain send-sge-limit
  [[ $output == "send-sge-limit (EINVAL)"*"fix: raise"*"mlx5: ENOMEM"*"qedr: -EINVAL"* ]]
  run -125 uroce explain send-sge-limt
  [[ $output == *"the nearest is 'send-sge-limit'"* ]]
  uroce explain --markdown | diff - "$BATS_TEST_DIRNAME/../../docs/rules.md"
}

@test "the report counts a process that became root, as under sudo" {
  powers=+setuid,+dac_override
  as_user=(setpriv --reuid 60001 --inh-caps "$powers" --ambient-caps "$powers")
  "${as_user[@]}" true || skip "only the real root can act as other users"
  run -0 timeout 60 "${as_user[@]}" "$UROCE" run --report report.json -- setpriv --reuid 0 ./failover
  [[ $output != *uroce:* && $(json report.json 'it["counters"]["messages_sent"]') = 100 ]]
}
