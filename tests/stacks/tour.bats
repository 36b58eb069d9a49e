load common

# plays SCENE PATTERN...: the scene's output has these, in this order.
plays() {
  local IFS='*'
  run -0 alone "$ROOT/examples/tour/run" "$1"
  echo "$output"
  # shellcheck disable=SC2053 # It is a pattern.
  [[ $output == *${*:2}* ]]
}

@test "a NIC's limits refuse a QP" {
  plays limits "8 SGEs: success" "max_sge is 4" "error?queue-capacity" "8 SGEs: Invalid argument"
}

@test "a P_Key index past the table" {
  plays pkey "error?pkey-index" "past the end: Invalid argument" "last index: success"
}

@test "atomics withheld" {
  plays atomics "counter is 42" "error?send-opcode" "Operation not supported" "counter is 40"
}

@test "an SRQ's limit event" {
  plays srq "3 left, with a limit of 2: no event" "2 left, with a limit of 2: no event" \
    "1 left, with a limit of 2: SRQ limit reached" "0 left, with a limit of 2: no event"
}

@test "malformed work requests" {
  plays malformed "error?send-sge-limit" "allowed: Invalid argument" "error?key-range" "local protection error" Flushed
}

@test "QP1 in each framing" {
  local expected=() framing
  for framing in ip:udp ipv6:udp vlan:ethertype:ip:udp "" vlan:ethertype; do
    expected+=("eth:ethertype:${framing:+$framing:}infiniband?CM: ConnectRequest" ConnectReply ReadyToUse)
  done
  plays qp1 "${expected[@]}"
}
