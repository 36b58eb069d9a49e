# shellcheck disable=SC2016 # The commands are expanded by the shell that runs them.
load cm

@test "rping, also with its own QP, and over IPv6" {
  cm_pair 'rping -s -a 0.0.0.0 -C 50 -V' 'rping -c -a $SERVER -C 50 -V -v'
  [ "$(grep -c "ping data" client.log)" = 50 ]
  cm_pair 'rping -s -a $SERVER -C 50 -V -q -S 30000' 'rping -c -a $SERVER -C 50 -V -q -S 30000'
  if [ "$NETWORK" = memory ]; then export SERVER=::1; else export SERVER=2001:db8::1; fi
  cm_pair 'rping -s -a :: -C 5 -V' 'rping -c -a $SERVER -C 5 -V'
}

@test "every address of the host works without --netdev" {
  [ "$NETWORK" = memory ] || skip "it is about one host"
  for address in 192.0.2.1 2001:db8::1 127.0.0.9; do
    SERVER=$address cm_pair 'rping -s -a $SERVER -C 5 -V' 'rping -c -a $SERVER -C 5 -V'
  done
}

@test "ucmatose, with many connections and a change of channel" {
  cm_pair 'ucmatose -c 20 -m' 'ucmatose -s $SERVER -c 20 -m'
  cm_pair 'ucmatose -P ib' 'ucmatose -P ib -s $SERVER -t 32 -a 15'
}

@test "udaddy and mckey" {
  cm_pair udaddy 'udaddy -s $SERVER'
  cm_pair 'stdbuf -oL mckey -m 239.1.1.1 -b $OWN' 'mckey -m 239.1.1.1 -b $OWN -s -o'
}

@test "rdma_server and rdma_xserver" {
  cm_pair rdma_server 'rdma_client -s $SERVER'
  cm_pair rdma_xserver 'rdma_xclient -s $SERVER'
  cm_pair 'rdma_xserver -c x' 'rdma_xclient -s $SERVER -c x'
  grep -q "end 0" client.log
}

@test "perftest" {
  for name in send_lat write_lat read_lat atomic_lat send_bw write_bw read_bw "write_bw -q 4" "send_lat -c UD"; do
    hurried cm_pair "ib_$name -F -R -n 20" "ib_$name -F -R -n 20 \$SERVER"
    has_figures
  done
}

@test "qperf" {
  # It destroys its CQ and PD while its QP still uses them, and ignores the errors.
  EXCUSED=object-in-use cm_pair qperf 'qperf $SERVER -t 1 -cm1 rc_lat rc_bw rc_rdma_read_bw rc_rdma_write_lat && qperf $SERVER quit'
  [ "$(grep -Ec '^ +(latency|bw) += +[1-9]' client.log)" = 4 ]
}

@test "fio" {
  local fio="fio --name=rdma --ioengine=rdma --port=8998 --bs=64k --size=1m" # No more sends than receives: its rnr_retry is 0.
  for verb in write read send; do
    # It destroys its CQ before its QP, and ignores the errors.
    EXCUSED=object-in-use cm_pair "$fio --rw=read --iodepth=16" "$fio --rw=write --hostname=\$SERVER --verb=$verb"
    grep -q "io=1024KiB" client.log
  done
}

@test "rping under each NIC's profile" {
  for profile in mlx5 mlx5-ib mana cxgb4 qedr hfi1 irdma rxe bnxt_re erdma ionic; do
    UROCE_PROFILE=$profile cm_pair 'rping -s -C 5 -V' 'rping -c -a $SERVER -C 5 -V'
  done
  for program in write_bw write_lat read_bw send_lat; do
    UROCE_PROFILE=cxgb4 cm_pair "ib_$program -F -R -n 20" "ib_$program -F -R -n 20 \$SERVER"
  done
}
