# shellcheck disable=SC2016 # The commands are expanded by the shell that runs them.
load common

serve_disk() {
  local target=iqn.2001-04.com.example:disk initiator=iqn.2001-04.com.example:client admin="tgtadm --lld iser --tid 1"
  head -c "$MIB" /dev/urandom >disk
  # The Verify tests read the disk and have the target compare what they got. Write10 fills its ends with 0xa6.
  # libiscsi takes what malloc gives it for zeros, which MALLOC_PERTURB_=255 makes true.
  TGT_IPC_SOCKET=$PWD/control pair "$1" "$(until_finished KILL tgtd --foreground --iser port=3260,pool_sz_mb=128)" "set -e
    until tgtadm --mode system --op show; do sleep 0.05; done
    $admin --mode target --op new --targetname $target
    $admin --mode logicalunit --op new --lun 1 --backing-store disk
    $admin --mode target --op bind --initiator-address ALL
    $admin --mode target --op bind --initiator-name $initiator
    MALLOC_PERTURB_=255 iscsi-test-cu --dataloss --fail -i $initiator -t SCSI.Verify10.Simple,SCSI.Verify10.Mismatch,SCSI.Write10.Simple \
      iser://\$SERVER:3260/$target/1
    touch finished"
  grep -Eq "tests +3 +3 +3 +0 " client.log
  run -1 grep "VERIFY10 is not implemented" client.log
  cmp -n $((256 * 512)) disk <(tr '\0' '\246' </dev/zero)
  expect_bytes $((32 * MIB))
}

@test "iSER: tgt serves a disk to libiscsi" {
  serve_disk 1
  serve_disk 2
}

# A machine that is running its BIOS, with 8 MiB of noise in its memory.
migrate() {
  local qemu="qemu-system-x86_64 -accel tcg -m 64 -nodefaults -display none -monitor stdio"
  head -c $((8 * MIB)) /dev/urandom >sent
  rm -f arrived monitor
  mkfifo monitor
  pair "$1" "$qemu -incoming rdma:\$SERVER:4444 <>monitor" "set -e
    printf '%s\n' \"migrate rdma:\$SERVER:4444\" 'info migrate' quit |
      $qemu -device loader,file=sent,addr=0x1000000,force-raw=on
    until grep -q 'VM status: running' server.log; do echo 'info status' >monitor && sleep 0.1; done
    printf '%s\n' 'pmemsave 0x1000000 0x800000 arrived' quit >monitor"
  grep -q "Migration status: completed" client.log
  cmp sent arrived
  expect_bytes $((8 * MIB))
}

@test "QEMU migrates a running machine" {
  migrate 1
  migrate 2
}
