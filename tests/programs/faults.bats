# Faults from the command line: their grammar, their seeds, and sweeps.
# shellcheck disable=SC2016 # Some commands are expanded by the shell that runs them.
load cm
load examples

@test "a mistake is refused before the program starts, with the nearest word" {
  while IFS='|' read -r fault words; do
    run -125 uroce run --fault "$fault" -- echo started
    echo "$output"
    [[ $output == *"$words"* && $output != *started* ]]
  done <<'END'
dorp:rate=1%|the nearest is 'drop'
drop:rat=1%|the nearest is 'rate'
drop:rate=150%|from 0% to 100%
drop:rate=5|from 0 to 1
drop:nth=0|from 1 to
drop:nth=1,rate=1%|not both
drop:opcode=RDMA_RED|the nearest is 'RDMA_READ'
drop:device=uroce1|the nearest is 'uroce0'
delay|needs time=
delay:time=200|needs a unit
delay:time=200usec|the nearest is 'us'
call:name=ibv_creat_cq|the nearest is 'ibv_create_cq'
call:name=ibv_create_cq,errno=ENOMEN|the nearest is 'ENOMEM'
completion:status=RETRY_EXC|the nearest is 'RETRY_EXC_ERR'
port-down:port=2|phys_port_cnt is 1
END
}

@test "a fault that never fires is reported, and fails --strict" {
  run -0 uroce run --report report.json --fault completion:status=GENERAL_ERR,nth=101 --fault device-fatal:after=1min -- ./failover
  [[ $output == *"warning[fault-unfired]: completion:"*"warning[fault-unfired]: device-fatal:"* ]]
  [ "$(json report.json '[f["fired"] for f in it["faults"]]')" = "[0, 0]" ]
  run -3 uroce run --strict --fault rnr -- ./failover
  run -0 unprivileged bash -c 'eval "$("$UROCE" env --fault rnr)"; ./failover'
  [[ $output == *"warning[fault-unfired]"* ]]
}

faults_of() {
  rm -f faults.log
  alone "$UROCE" run --log faults.log --report report.json "$@" --fault "drop:rate=3%;corrupt:rate=3%;duplicate:rate=3%" \
    --fault "reorder:rate=3%;delay:rate=3%,time=100us" -- ./run-pair 18515 ibv_rc_pingpong -g 1 -n 30 -s 8192 -c
  [ "$(grep -c fault-injected faults.log)" = "$(json report.json 'it["counters"]["faults_injected"]')" ]
  grep fault-injected faults.log | sort | md5sum
}

@test "twenty runs with one seed give the same faults, and another seed gives others" {
  first=$(faults_of --seed 1)
  [ "$(wc -l <faults.log)" -gt 40 ]
  for _ in {2..20}; do [ "$(faults_of --seed 1)" = "$first" ]; done
  [ "$(faults_of --seed 2)" != "$first" ]
  chosen=$(faults_of 2>hint)
  [ "$(faults_of --seed "$(grep -o '[0-9]*$' hint)")" = "$chosen" ]
}

@test "rping's data is right under 5% each of four packet faults" {
  export UROCE_FAULT="drop:rate=5%;duplicate:rate=5%;reorder:rate=5%;corrupt:rate=5%" UROCE_SEED=3
  EXCUSED='fault-injected|bad-packet' cm_pair 'rping -s -C 50 -V -S 9000' 'rping -c -a $SERVER -C 50 -V -S 9000 -v'
  [ "$(grep -c "ping data" client.log)" = 50 ]
  grep -q "corrupt:rate=5%: it hit" client.log
}

@test "the examples reconnect, and fail over" {
  run -0 uroce run --fault completion:status=RETRY_EXC_ERR,nth=40 -- ./failover
  [[ $output == *"write 40 on uroce0: transport retry counter exceeded"*"finished on uroce0" ]]
  run -0 uroce run --devices 2 --fault port-down:device=uroce0,nth=40 -- ./failover
  [[ $output == *"write 40 on uroce0: transport retry counter exceeded"*"finished on uroce1" ]]
}

@test "sweep finds the planted crash and hang, and its commands repeat them" {
  run -1 --separate-stderr uroce sweep --timeout 3 --set 'max_sge=4' -- ./cleanup-planted "an argument's space"
  [[ ${lines[0]} == "crashed: ibv_create_qp at "*"cleanup.cpp:"*"(SIGSEGV)" ]]
  [[ ${lines[3]} == "    #0 "* && $output == *$'\nhung: ibv_post_send at '* && ${lines[-1]} == *" 1 crashed, 1 hung, 0 not reached" ]]
  [[ ${lines[1]} == *"--set max_sge=4 -- ./cleanup-planted 'an argument'\''s space'" ]]
  run -139 eval "${lines[1]}"
}

@test "sweep clears the corrected twin, and refuses a command that fails anyway" {
  run -0 --separate-stderr uroce sweep -- ./cleanup
  [[ ${lines[-1]} =~ ^(1[0-9])" call sites: "([0-9]+)" handled, 0 crashed, 0 hung, 0 not" && ${BASH_REMATCH[1]} == "${BASH_REMATCH[2]}" ]]
  run -125 uroce sweep -- false
  run -125 uroce sweep -- true
}
