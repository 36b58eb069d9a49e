# --trace, read as a viewer reads it.
# shellcheck disable=SC2016 # jq expands them.
load scenes

# ask FILTER: of the events, with `track` added to each, and with what an arrow's end lies in as `slice`.
ask() {
  jq -c '.traceEvents | (map(select(.name == "thread_name") | {key: "\(.pid) \(.tid)", value: .args.name}) | from_entries) as $tracks
    | map(.track = $tracks["\(.pid) \(.tid)"]) | map(select(.ph == "X")) as $slices
    | map(if .cat == "message" then . as $at | .slice = ($slices[] | select(.pid == $at.pid and .tid == $at.tid and
        .ts <= $at.ts and $at.ts <= .ts + .dur)) else . end) | '"$1" trace.json
}

@test "it shows each request, its receive, and what happened around them, up to a crash" {
  for transport in auto wire; do
    run -137 play --trace trace.json --transport $transport --fault rnr:nth=1 -- eventful
    [ "$(ask 'map(select(.cat == "request") | [.name, .args.wr_id, .args.status] | join(" ")) | sort')" = \
      '["RDMA_WRITE 0x1 unsignalled","RDMA_WRITE 0x5 REM_ACCESS_ERR","RECV 0xc SUCCESS","RECV 0xd SUCCESS","RECV 0xe SUCCESS","SEND 0x2 SUCCESS","SEND 0x3 SUCCESS","SEND 0x4 SUCCESS"]' ]
    [ "$(ask 'map(select(.slice)) | group_by(.id) | map(map(.slice.args.wr_id) | join(" "))')" = '["0x2 0xc","0x3 0xd","0x4 0xe"]' ]
    [ "$(ask 'map(select(.cat == "request") | .track | sub(" receives"; "")) | unique | map(test("^QP 0x"))')" = '[true,true]' ]
    marks=$(ask 'map(select(.ph == "i" and .track) | .name) | unique')
    [[ $marks == *'"RNR wait"'*'"error[key-range]"'*'"state INIT","state RTR","state RTS"'* ]]
    [ "$(ask 'map(select(.name == "note[fault-injected]" or .name == "ibv_get_cq_event") | .ph) | sort')" = '["X","i"]' ]
    # A viewer drops a slice that overlaps another of its row.
    [ "$(ask 'map(select(.ph == "X")) | group_by([.pid, .tid]) | map(sort_by(.ts) | [.[:-1], .[1:]] | transpose[]
      | select(.[0].ts + .[0].dur > .[1].ts + 0.0005))')" = '[]' ]
  done
}

@test "it has the connection manager's events, and retries" {
  play --trace trace.json --fault drop:nth=1,opcode=SEND -- cm_traffic
  [[ $(ask 'map(select(.ph == "i") | .name) | unique') == *CONNECT_REQUEST*ESTABLISHED*'"retry"'* ]]
}

@test "arrows cross between processes, for each kind of QP and from an SRQ, also under a second launcher" {
  for kind in rc uc ud srq; do
    alone uroce run --trace trace.json -- uroce run --require-traffic -- sh -c \
      "ibv_${kind}_pingpong -g 1 -n 32 -s 64 & until ibv_${kind}_pingpong -g 1 -n 32 -s 64 localhost; do sleep 0.02; done; wait"
    [ "$(ask 'map(select(.slice)) | group_by(.id) | map(select(.[0].pid != .[1].pid and .[1].slice.name == "RECV")) | length')" -ge 64 ]
    [ "$(ask 'map(select(.name == "process_name") | .args.name) | unique')" = "[\"ibv_${kind}_pingpong\"]" ]
  done
}

@test "past its limit it keeps the end, and says so" {
  run -0 play --trace trace.json -- traffic 130000
  [[ $output == "uroce: note: trace.json holds the last 500000 of 5200"* ]]
  grep -q "\"wr_id\":\"$(printf %#x 129999)\"" trace.json
  run -1 grep -q '"wr_id":"0x1"' trace.json
}

@test "a command that never opens the device leaves an empty one, and a bad path stops the run" {
  alone uroce run --trace trace.json -- true
  [ "$(ask length)" = 0 ]
  run -125 alone uroce run --trace missing/trace.json -- touch started
  [ ! -e started ]
}
