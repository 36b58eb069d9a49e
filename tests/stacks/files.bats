# The device's files under /sys and /dev, as the programs that read them see them.
load common

TWO=(--device-name nic7 --devices 2)
CARDS=(--profile mlx5-ib --device-name mlx5_0 --devices 2)

# same_as_kernel PROFILE COMMAND...: through the interposer, it prints what it does on mounted files with no interposer.
same_as_kernel() {
  alone uroce run --profile "$1" "${TWO[@]}" -- "${@:2}" | sort >ours
  alone uroce run --profile "$1" "${TWO[@]}" --mount-sysfs -- env -u LD_PRELOAD "${@:2}" | sort >kernels
  diff kernels ours
}

@test "each call of the C library follows a path as the kernel does" {
  gcc -O2 -D_FORTIFY_SOURCE=2 "$BATS_TEST_DIRNAME/paths.c" -o paths
  for profile in generic mlx5-ib; do
    same_as_kernel $profile ./paths
    [ "$(grep -c ': done$' ours)" -gt 300 ]
    grep -qx 'ports/1/state holds 4: ACTIVE' ours
  done
}

@test "so do the shell and its tools, and what they start" {
  # shellcheck disable=SC2016 # The inner shell expands them.
  for profile in generic irdma; do
    same_as_kernel $profile bash -ec 'cd -P /sys/class/infiniband/nic8/ports
      /bin/pwd; cat 1/gids/1; find .. -not -path "*/gid*"; (cd 1/../../..; ls); realpath ../../../..
      find /sys/devices -name "uverbs*"; grep -r ACTIVE /sys/class/infiniband/*/ports/; echo /sys/class/inf*/*
      cp -r /sys/class/infiniband/nic8/ports/1/pkeys "$0" && ls "$0" && rm -r "$0"
      /usr/bin/python3 -c "import os, subprocess
print(sorted(len(files) for _, _, files, _ in os.fwalk(\"1\")), flush=True)
subprocess.run([\"cat\", \"node_guid\"], cwd=\"../subsystem/nic7\", check=True)"' "$PWD/copy"
    grep -q '/infiniband/nic8/ports$' ours
  done
}

@test "nothing can be written there, and nothing is left on disk" {
  run -0 alone uroce run -- sh -c 'cd /sys/class/infiniband/uroce0; echo x >node_desc; echo x >new; ls /dev/shm /tmp'
  [[ ${lines[0]} == *"node_desc: Permission denied" && ${lines[1]} == *"new: Permission denied" ]]
  [[ $output != *uroce-sysfs* ]]
  run -0 alone uroce run "${TWO[@]}" -- sh -c 'ls /dev | grep infiniband; find /dev/infiniband -type c | sort'
  [ "$output" = $'infiniband\n/dev/infiniband/rdma_cm\n/dev/infiniband/uverbs0\n/dev/infiniband/uverbs1' ]
}

@test "the machine's own devices are hidden" {
  run -0 alone sh -c 'mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mana_0 /sys/class/infiniband_mad &&
    uroce run -- sh -c "ls /sys/class/infiniband; cd /sys/class; ls -d inf*; test ! -e infiniband/mana_0"'
  [ "$output" = $'uroce0\ninfiniband\ninfiniband_verbs' ]
}

@test "generic and rxe are virtual, and every other profile is a whole PCI function" {
  for profile in $(uroce profile list | awk '$1 ~ /^[a-z]/ { print $1 }'); do
    # shellcheck disable=SC2016 # The inner shell expands them.
    run -0 alone uroce run --profile "$profile" -- bash -ec 'cd -P /sys/class/infiniband/uroce0/../..
      [[ $PWD != /sys/devices/virtual ]] || exec echo virtual
      address=${PWD##*/}
      [[ $(readlink infiniband/uroce0/device) == "../../../$address" && $(realpath subsystem) == /sys/bus/pci ]]
      [[ . -ef /sys/class/pci_bus/${address%:*}/../../$address && . -ef /sys/bus/pci/devices/$address ]]
      [[ . -ef driver/$address && . -ef /sys/class/infiniband_verbs/uverbs0/device && -s ../max_link_speed ]]
      echo "$(<vendor) $(<device) $(<class) $(basename "$(readlink driver)") $(<max_link_speed) $(<numa_node)"'
    echo "$profile $output" >>found
  done
  grep -cx -e 'generic virtual' -e 'rxe virtual' -e 'mlx5 0x15b3 0x101d 0x020000 mlx5_core 16.0 GT/s PCIe 0' \
    -e 'hfi1 0x8086 0x24f0 0x020800 hfi1 8.0 GT/s PCIe 0' found | grep -x 4
  [ "$(grep -c virtual found)" = 2 ]
}

@test "eight NICs have the NUMA nodes and the switches that they are given, and a bus each" {
  # shellcheck disable=SC2016 # The inner shell expands them.
  run -0 alone uroce run --profile mlx5 --devices 8 --set 'numa_node=[0,0,0,0,1000,1000,1000,1000]' \
    --set 'pci_switch=[1,1,2,2]' -- bash -ec 'for nic in /sys/class/infiniband/*/device; do
      echo "$(<$nic/numa_node) $(realpath $nic/../..) $(basename $(realpath $nic)) [$(<$nic/local_cpulist)]"
    done'
  [ "$(cut -d ' ' -f 1,2 <<<"$output" | uniq -c | awk '{ print $1, $2 }' | xargs)" = "2 0 2 0 2 1000 2 1000" ]
  [ "$(grep -o ' 00fe:..:00.0 ' <<<"$output" | sort -u | wc -l)" = 8 ]
  [ "$(grep -c '\[\]$' <<<"$output")" = 4 ]
  run -125 limited uroce run --set 'numa_node=[0,one]' -- true
  [[ $output == *"numa_node must be a whole number from 0 to 1023"* ]]
  run -125 limited uroce run --set pci_driver=../x -- true
  [[ $output == *"pci_driver is up to 32 letters"* ]]
}

@test "ibstat and ibstatus show two devices" {
  run -0 alone uroce run "${CARDS[@]}" -- ibv_devinfo -d mlx5_1
  lid=$(awk '$1 == "port_lid:" { print $2 }' <<<"$output")
  run -0 alone uroce run "${CARDS[@]}" -- ibstat
  [[ $output == "CA 'mlx5_0'"*"CA 'mlx5_1'"*"CA type: MT4123"*"State: Active"*"Rate: 200"*"Base lid: $lid"* ]]
  [ "$(grep 'Node GUID' <<<"$output" | sort -u | wc -l)" = 2 ]
  run -0 alone uroce run "${CARDS[@]}" -- ibstatus
  [[ $output == *"'mlx5_0' port 1"*"'mlx5_1' port 1"*"$(printf %#x "$lid")"*"200 Gb/sec (4X HDR)"* && $output != *unknown* ]]
  run -0 alone uroce run "${TWO[@]}" -- ibstat nic8
  [[ $output == "CA 'nic8'"*"Link layer: Ethernet" ]]
}

@test "lstopo and lspci show each under its own card, behind the switch" {
  run -0 alone uroce run "${CARDS[@]}" --set pci_switch=1 -- lstopo-no-graphics -v --no-caches
  [[ $output =~ busid=00fe:01:00.0.*busid=00fe:03:00.0\ id=15b3:101b\ class=0207[^$'\n']*link=31.51GB/s.*\"mlx5_0\".*busid=00fe:04:00.0.*\"mlx5_1\" ]]
  run -0 alone uroce run "${CARDS[@]}" -- lspci -nk -d 15b3:
  [[ $output == *"00fe:01:00.0 0207: 15b3:101b"*"driver in use: mlx5_core"*"00fe:02:00.0 0207: 15b3:101b"* ]]
}

@test "node_exporter reports both under --mount-sysfs" {
  for profile in mlx5-ib generic; do
    # shellcheck disable=SC2016 # The inner shell expands it.
    run -0 alone uroce run --profile $profile "${TWO[@]}" --mount-sysfs -- sh -c 'prometheus-node-exporter \
      --collector.disable-defaults --collector.infiniband --web.listen-address 127.0.0.1:9100 2>log &
      curl -s --noproxy "*" --retry 20 --retry-connrefused --retry-delay 1 http://127.0.0.1:9100/metrics; kill $!'
    grep -qx 'node_scrape_collector_success{collector="infiniband"} 1' <<<"$output"
    [ "$(grep -cx 'node_infiniband_state_id{device="nic[78]",port="1"} 4' <<<"$output")" = 2 ]
  done
  grep -qx 'node_infiniband_rate_bytes_per_second{device="nic8",port="1"} 1.25e+10' <<<"$output"
}
