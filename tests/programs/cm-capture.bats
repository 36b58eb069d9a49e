# shellcheck disable=SC2016,SC2030,SC2031 # The commands are expanded by the shell that runs them; tests are no subshells.
load cm

export CLIENT_OPTIONS="--pcap traffic.pcap"

# The kinds of message, in order, that tshark decodes in packets that match the filter.
decoded() {
  tshark -r traffic.pcap -T fields -e _ws.col.Info \
    -Y "infiniband.bth.destqp == 1 && infiniband.deth.q_key == 0x80010000 && !_ws.malformed && ($1)" 2>/dev/null |
    sed 's/^CM: //; s/ .*//' | uniq | head -n 4 | xargs
}

connects_over() {
  cm_pair 'rping -s -a $SERVER -C 2' 'rping -c -a $SERVER -C 2'
  [ "$(decoded "$1")" = "ConnectRequest ConnectReply ReadyToUse DisconnectRequest" ]
}

@test "tshark decodes a connection over IPv4 and IPv6" {
  connects_over "ip && udp.dstport == 4791"
  [ "$(decoded "infiniband.cm.req.serviceid.dport == 7174 && infiniband.cm.req.ip_cm.sip4 == 192.0.2.2")" = ConnectRequest ]
  SERVER=2001:db8::1 connects_over "ipv6 && udp.dstport == 4791"
}

@test "and as RoCE v1, and with a VLAN tag" {
  export KEEP_CAPABILITIES=1
  UROCE_CM_ROCE=v1 connects_over "eth.type == 0x8915 && infiniband.grh"
  UROCE_VLAN=5 connects_over "vlan.id == 5 && udp"
  UROCE_VLAN=5 UROCE_CM_ROCE=v1 connects_over "vlan.id == 5 && vlan.etype == 0x8915"
}

@test "and on one host, where only the client asks for the wire" {
  NETWORK=memory connects_over "ip.src == 127.0.0.1"
}
