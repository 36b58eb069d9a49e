load common

python() {
  uroce run "${OPTIONS[@]}" -- /usr/bin/python3 -c "$1"
}

@test "every public symbol of the system's libraries is here with its version" {
  symbols() { objdump -T "$1" | awk '/ D[FO] \.(text|bss|data)/ && $(NF-1) ~ /^(IBVERBS|RDMACM)_1/ { print $(NF-1), $NF }' | sort; }
  for library in libibverbs.so.1 librdmacm.so.1; do
    symbols "$(/sbin/ldconfig -p | awk -v name="$library" '$1 == name { print $NF; exit }')" >theirs
    symbols "moved/lib/uroce/$library" >ours
    [ "$(wc -l <theirs)" -gt 60 ]
    run -0 comm -23 theirs ours
    [ -z "$output" ]
  done
  [ "$(wc -l <ours)" = 74 ]
}

@test "no C++ symbol is exported or needed" {
  [ -z "${TEST_SANITIZER:-}" ] || skip "the sanitizer replaces operator new"
  for library in libibverbs.so.1 librdmacm.so.1 liburoce-interposer.so; do
    run -0 nm -D "moved/lib/uroce/$library"
    [[ $output != *" _Z"* ]]
  done
}

@test "dlopen finds ours under either name, and vendor libraries decline the device" {
  run -0 python '
import ctypes
for name in "libibverbs.so", "libibverbs.so.1":
    verbs = ctypes.CDLL(name)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    device = ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    print(verbs.ibv_get_device_name(device).decode(), end=" ")
ctypes.CDLL("libefa.so.1")
print(ctypes.CDLL("libmlx5.so.1").mlx5dv_is_supported(device) & 0xff)'
  [ "$output" = "uroce0 uroce0 0" ]
}

@test "the device's files are there for the shell's tools" {
  run -0 uroce run -- sh -ec '
    test -c /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0
    ls -l /sys/class/infiniband/uroce0/ >/dev/null
    readlink /sys/class/infiniband/uroce0
    cat /sys/class/infiniband/*/ports/1/gid_attrs/types/1
    cd /sys/class/infiniband/uroce0/ports/1 && cat gids/1'
  [ "$output" = $'../../devices/virtual/infiniband/uroce0\nRoCE v2\n0000:0000:0000:0000:0000:ffff:7f00:0001' ]
  run -1 uroce run -- cat /sys/class/infiniband/uroce1/node_guid
  run ! uroce run -- sh -c 'echo x >/sys/class/infiniband/uroce0/node_desc'
}

@test "the files follow the settings, through each way of listing" {
  OPTIONS=(--devices 2 --device-name nic7 --set phys_port_cnt=3)
  run -0 python '
import ctypes, os
libc = ctypes.CDLL(None)
print(os.listdir("/sys/class/infiniband"), os.path.isdir("/sys/class/infiniband/uroce0"))
print(libc.scandir(b"/sys/class/infiniband/nic8/ports", ctypes.byref(ctypes.c_void_p()), None, None))
found = (ctypes.c_size_t * 16)()
print(libc.glob(b"/sys/class/infiniband/*/ports/*/state", 0, None, found), found[0])
libc.realpath.restype = ctypes.c_char_p
print(libc.realpath(b"/sys/class/infiniband/nic8/device", None).decode())
print(open("/sys/class/infiniband/nic8/ports/3/gids/1").read(), end="")'
  [ "$output" = "['nic7', 'nic8'] False
5
0 6
/sys/devices/virtual/infiniband/nic8/device
0000:0000:0000:0000:0000:ffff:7f01:0201" ]
}

@test "UCX finds the device and runs over it" {
  run -0 uroce run -- ucx_info -d
  [[ $output == *rc_verbs* && $output == *ud_verbs* ]]
  # One that is built with MPI expects mpirun whenever its input is no terminal. The others lack the option.
  local sockets=()
  if ldd "$(command -v ucx_perftest)" | grep -q libmpi; then sockets=(-P 0); fi
  # UCX finds the inline limit by trying, and its UD may drop what it then sends again.
  UCX_TLS=rc_v,ud_v COMPLAINT=error pair ucx_perftest "${sockets[@]}" -t tag_lat -n 200 -w 10
}
