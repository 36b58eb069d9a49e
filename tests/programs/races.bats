# --chaos from the command line, the README's race, and our own tests of verbs under --strict.
load cm
load examples

@test "a missing fence passes a plain run, is named by --strict, and strikes under --chaos" {
  run -0 uroce run -- ./fence
  [ "$output" = "the READ fetched the old value" ]
  run -3 uroce run --strict -- ./fence
  [[ $output == *"warning[missing-fence]"*"/fence.cpp:9)"*"/fence.cpp:10)"*IBV_SEND_FENCE* ]]
  run -1 uroce sweep --chaos --seeds 10 -- ./fence
  [[ $output == *"failed (exit 1)"*"uroce run --seed "*" --chaos -- ./fence"*"read-overtaken: RDMA_WRITE 0 overtook RDMA_READ 0"* ]]
  [[ ${lines[-1]} =~ ^10\ seeds:\ [1-9]\ passed,\ [1-9]\ failed$ ]]
}

@test "a run that fails under --chaos says its seed and the last freedoms" {
  run -0 uroce run --chaos -- ./failover
  [[ $output =~ ^uroce:\ to\ repeat\ these\ choices,\ add\ --seed\ [0-9]+ && $output != *freedoms* ]]
  run -7 uroce run --chaos --seed 5 --report report.json -- sh -c './failover; exit 7'
  [[ $output == *"failed under --chaos --seed 5"*" ms  late-request: "*"was held back for at least "*" us (process "* ]]
  [ "$(json report.json 'it["freedoms"]["late-request"] > 50')" = True ]
  # shellcheck disable=SC2016 # The inner shell expands it.
  run -0 unprivileged bash -c 'eval "$("$UROCE" env)"; UROCE_CHAOS=1 ./failover'
  [[ $output == *"note[chaos]"*UROCE_SEED=* ]]
}

choices_of() {
  uroce run --chaos --seed "$1" --trace trace.json -- ./failover >/dev/null
  grep -oE 'at least [0-9]+ us' trace.json | xargs
}

@test "one seed makes the same choices, and another makes others" {
  first=$(choices_of 1)
  [ "${#first}" -gt 500 ]
  for _ in {1..5}; do [ "$(choices_of 1)" = "$first" ]; done
  [ "$(choices_of 2)" != "$first" ]
}

@test "a sweep of seeds passes a correct program, heeds --strict, and refuses what does not apply" {
  run -0 uroce sweep --chaos --seed 7 --seeds 4 --jobs 2 -- ./failover
  [[ $output == *"seed 10"* && ${lines[-1]} = "4 seeds: 4 passed, 0 failed" ]]
  run -1 uroce sweep --chaos --strict --seeds 1 -- ./reuse
  [[ $output == *"seed 1 failed (--strict found send-buffer-changed)"* ]]
  run -1 uroce sweep --chaos --seeds 1 --timeout 0.1 -- sleep 10
  [[ $output == *"seed 1 failed (timeout)"* ]]
  run -125 uroce sweep --seeds 3 -- true
  run -125 uroce sweep --chaos --errno EIO -- true
}
