# shellcheck disable=SC2030,SC2031 # It takes each test for a subshell.
load common

count() {
  tshark -r traffic.pcap -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -Y "$1" 2>/dev/null | wc -l
}

# captured FILTER PROGRAM ARG...: the client's capture holds both directions, all RoCE, and all matching FILTER.
captured() {
  local filter=$1
  shift
  CLIENT_OPTIONS="--pcap traffic.pcap" pair "$@" -n 20 -s 1000
  [ "$(count "infiniband.bth.opcode in {4, 100}")" -ge 40 ]
  [ "$(count "!(infiniband.bth && ($filter)) || _ws.malformed || _ws.expert.severity == error")" = 0 ]
}

@test "RoCE v2 over IPv4 and IPv6" {
  captured "ip && udp.dstport == 4791" ibv_rc_pingpong -g 1
  captured "ipv6 && udp.dstport == 4791" ibv_ud_pingpong -g 2
}

@test "RoCE v1, and both versions with a VLAN tag" {
  export KEEP_CAPABILITIES=1 UROCE_VLAN=5
  captured "eth.type == 0x8915 && infiniband.grh" ibv_rc_pingpong -g 4
  captured "vlan.id == 5 && udp" ibv_rc_pingpong -g 7
  captured "vlan.id == 5 && vlan.etype == 0x8915" ibv_ud_pingpong -g 10
}

@test "without the capability, a RoCE v1 GID says what it needs" {
  run -1 pair ibv_rc_pingpong -g 4
  [[ $output == *"error[wire-raw-frames]: ibv_modify_qp returned EPERM"*CAP_NET_RAW* ]]
}

@test "one end's --pcap puts both on the wire, on one host too" {
  for kind in rc ud; do
    CLIENT_OPTIONS="--pcap traffic.pcap" unprivileged ./two-hosts env -u HOST_B ./run-pair 18515 "ibv_${kind}_pingpong" -g 1 -n 20 -s 100
    [ "$(count "infiniband.bth.opcode in {4, 100}")" -ge 40 ]
  done
}

@test "one file holds all of a command's processes, and each packet once" {
  unprivileged ./two-hosts env -u HOST_B "$UROCE" run --pcap traffic.pcap -- ./run-pair 18515 ibv_ud_pingpong -g 1 -n 20
  [ "$(count infiniband)" = 40 ]
}
