# What makes a run pass or fail, and what keeps runs apart.
# shellcheck disable=SC2016 # Some commands are expanded by the shell that runs them.
load scenes

@test "--min-bytes fails a run in which too little moved" {
  run -0 play --min-bytes 1K -- traffic 11
  run -3 play --min-bytes 1K -- traffic 10
  [[ $output == *"error[no-traffic]: too little moved: 1 process moved 1000 bytes in 10 messages, and --min-bytes is 1024"* ]]
  run -3 play --min-bytes 0 -- traffic 0
  run -125 play --min-bytes 1.5k -- traffic
  [[ $output == *"--min-bytes"*"not '1.5k'"* ]]
}

@test "matrix shows which runs moved nothing, and fails them on request" {
  local command=(--profiles "generic,rxe" --junit nics.xml -- sh -c '[ $UROCE_PROFILE = rxe ] || $SCENES traffic 20')
  run -0 alone uroce matrix "${command[@]}"
  [[ ${lines[1]} == "generic "*" pass "*" 2.0kB "* && ${lines[2]} == "rxe "*" pass "*" no traffic "* ]]
  grep -A 1 'name="rxe"' nics.xml | grep '<skipped message="no traffic"/>'
  run -1 alone uroce matrix --require-traffic "${command[@]}"
  [[ ${lines[1]} == *" pass "* && ${lines[2]} == "rxe "*" exit 3 "*" no traffic "* ]]
  grep -A 1 'name="rxe"' nics.xml | grep '<failure message="no traffic: no process opened a device"/>'
  run -1 alone uroce matrix --min-bytes 2001 "${command[@]}"
  [[ ${lines[1]} == *" exit 3 "*"too little traffic"* ]]
}

@test "matrix heeds --strict and --allow" {
  run -0 alone uroce matrix --profiles generic -- "$SCENES" reuse
  run -1 alone uroce matrix --profiles generic --strict -- "$SCENES" reuse
  [[ ${lines[1]} == *" exit 3 "*"warning[send-buffer-changed]"* ]]
  run -0 alone uroce matrix --profiles generic --strict --allow send-buffer-changed -- "$SCENES" reuse
}

@test "the JUnit file is well formed after bytes that look like a character past the last" {
  run -0 alone uroce matrix --profiles rxe --junit nics.xml -- printf 'a\364\220\200\200b\355\240\200c\370\210\200\200\200d'
  run -0 /usr/bin/python3 -c 'import xml.etree.ElementTree as tree; print(tree.parse("nics.xml").findtext(".//system-out"))'
  [ "$output" = abcd ]
}

@test "an allowed finding is neither printed nor fatal, and stays in the report" {
  run -3 play --strict --allow leak -- two_places
  run -0 play --strict --allow leak --allow port-number --report report.json -- two_places
  [ -z "$output" ]
  [ "$(jq -c '.findings[] | [.rule, .count, .allowed, .allowed_by]' report.json)" = '["port-number",2,true,"--allow"]' ]
  run -125 play --allow port-numbr -- traffic
  [[ $output == *"the nearest is 'port-number'"* ]]
}

@test "a suppression matches by rule, and by function, library, line and caller" {
  allowed_by() {
    printf '\357\273\277# As an editor on Windows saves it.\r\n{\r\n\tmine\r\n' >known.supp
    printf '\t%s\r\n' "$@" '}' >>known.supp
    play --suppressions known.supp --report report.json -- two_places
    jq '[.findings[] | select(.allowed and .allowed_by == "mine") | .count] | add // 0' report.json
  }
  [ "$(allowed_by uroce:port-number fun:first_probe)" = 1 ]
  [ "$(allowed_by 'uroce:*' 'fun:*_prob?' fun:two_places)" = 2 ]
  [ "$(allowed_by uroce:port-number ... fun:main)" = 2 ]
  [ "$(allowed_by uroce:port-number obj:scenes)" = 2 ]
  [ "$(allowed_by uroce:port-number "src:scenes.c:$(grep -n 'void second_probe' "$BATS_TEST_DIRNAME/scenes.c" | cut -d : -f 1)")" = 1 ]
  [ "$(allowed_by uroce:port-number fun:two_places)" = 0 ]
  [ "$(allowed_by uroce:port-number 'obj:*/libother.so*')" = 0 ]
  [ "$(allowed_by uroce:leak fun:first_probe)" = 0 ]
}

@test "a mistake in a suppressions file stops the run, and is named" {
  for case in '{\nname\nuroce:leek\n}|nearest is' '{\nname\nuroce:leak\nfunc:f\n}|a frame is' '{\nname\nuroce:leak|no closing' \
    '{\nuroce:leak\n}|begins with a name' 'leak|begins with a line'; do
    printf '\n%b\n' "${case%|*}" >bad.supp
    run -125 alone uroce run --suppressions bad.supp -- touch started
    [[ $output == *"bad.supp:2: "*"${case#*|}"* && ! -e started ]]
  done
}

@test "a run writes the entries that it needs, and they allow those findings and no others" {
  local both=(sh -c '$SCENES two_places; $SCENES lost_peer; $SCENES two_places')
  run -3 alone uroce run --strict --write-suppressions known.supp -- "${both[@]}"
  [ "$(grep -c '^{' known.supp)" = 4 ]
  grep -A 2 uroce:peer-absent known.supp | xargs | grep -x 'uroce:peer-absent fun:post fun:lost_peer'
  run -0 alone uroce run --strict --suppressions known.supp --write-suppressions - -- "${both[@]}"
  [ "$output" = "transport retry counter exceeded" ]
  run -3 play --strict --suppressions known.supp -- overrun
}

@test "the recipe of the manual fails when nothing moved and on a new finding, and passes otherwise" {
  recipe=$(sed -n '/^## In a CI job/,/^## / { /^uroce run/,/make test/p }' "$ROOT/docs/ci.md")
  recipe_with() {
    printf 'test:\n\t%s\n' "$1" >Makefile
    alone bash -ec "$recipe"
  }
  touch uroce.supp
  run -0 recipe_with "$SCENES traffic 20000"
  run -3 recipe_with true
  run -3 recipe_with "$SCENES traffic 20000; $SCENES reuse"
  cat uroce-new.supp >>uroce.supp
  run -0 recipe_with "$SCENES traffic 20000; $SCENES reuse"
}

@test "isolated commands use one port at once, on either transport and with no user namespaces" {
  for transport in auto wire; do
    run -0 alone bash -ec 'echo 0 >/proc/sys/user/max_user_namespaces
      job() { setpriv --bounding-set=-all --inh-caps=-all uroce run --require-traffic --transport $0 "$@" -- $SCENES cm_traffic 5; }
      job --isolate & first=$!
      job --isolate & second=$!
      job
      wait $first && wait $second' $transport
    [ -z "$output" ]
  done
  run -1 alone bash -c '$0 run -- $SCENES cm_traffic 5 & $0 run -- $SCENES cm_traffic 5; status=$?; wait $! && exit $status' uroce
  [[ $output == *cm-port-taken*--isolate* ]]
}

@test "an isolated command meets no other, and stat still shows it" {
  run -0 alone bash -c 'uroce run --isolate -- rping -s -a 127.0.0.1 -C 1 &
    until uroce stat | grep -q rping; do sleep 0.02; done
    uroce run -- rping -c -a 127.0.0.1 -C 1
    uroce run --isolate -- sh -c "rping -c -a 127.0.0.1 -C 1; uroce stat"
    kill $!'
  [ "$(grep -c cm-no-listener <<<"$output")" = 2 ]
  [[ $output == *"No process of this"* ]]
  run -125 alone uroce run --isolate --netdev lo -- true
}

@test "matrix runs jobs at once, prints them in order, and can give each its own TCP ports" {
  # Each waits for the other, so they pass only together.
  run -0 alone uroce matrix --jobs 2 --timeout 20 --require-traffic --profiles rxe,generic -- sh -c \
    'touch $UROCE_PROFILE; until [ -e rxe -a -e generic ]; do sleep 0.02; done; $SCENES cm_traffic 3'
  [[ ${lines[1]} == "rxe "*pass* && ${lines[2]} == "generic "*pass* ]]
  run -0 alone uroce matrix --jobs 3 --isolate-network --require-traffic --profiles rxe,generic,generic -- sh -c \
    'ibv_rc_pingpong -g 1 -n 10 & sleep 0.3; until ibv_rc_pingpong -g 1 -n 10 localhost; do kill -0 $! || exit; done; wait $!'
}

@test "sweep groups crashes by their stack, also with jobs, and can require traffic" {
  run -1 --separate-stderr alone uroce sweep --jobs 3 -- "$SCENES" careless
  line_of() { grep -n "$1" "$BATS_TEST_DIRNAME/scenes.c" | cut -d : -f 1; }
  [[ $output == *"crashed: ibv_create_cq"*"crashed: ibv_create_cq"*"of the 2 crashes above:"$'\n'"    #0 careless+0x"*":$(line_of 'index]->cqe'))"$'\n'"    #1 main"* ]]
  grep -A 1 "of the crash above" <<<"$output" | grep ":$(line_of 'ibv_alloc_pd(context)->handle'))"
  [[ ${lines[-1]} == "5 call sites: 1 handled, 4 crashed, 0 hung, 0 not reached" && $output != *--jobs* ]]
  run -1 alone uroce sweep --require-traffic -- "$SCENES" careless
  [[ $output == "no traffic to sweep"* ]]
}

@test "a signal to the process group arrives once, as does one to the launcher" {
  for target in '-$!' '$!'; do
    alone bash -c "setsid uroce run --report report.json -- $SCENES counting_signals >said &
      until grep -q ready said; do sleep 0.02; done; sleep 0.1; kill -TERM -- $target; wait \$!"
    [ "$(tail -n 1 said)" = 1 ]
    rm said
  done
}

@test "a launcher that is killed leaves nothing behind" {
  mkdir scratch
  TMPDIR=$PWD/scratch run -0 alone unshare --ipc bash -c 'uroce run --report report.json --trace trace.json -- $SCENES counting_signals >said &
    until grep -q ready said; do sleep 0.02; done
    [ "$(ipcs -m | grep -c dest)" = 1 ] && kill -9 $! || exit
    while ipcs -m | grep -q ^0x; do sleep 0.02; done'
  [ -z "$(ls scratch)" ]
}
