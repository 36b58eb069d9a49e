# Stock programs under each NIC's profile.
# shellcheck disable=SC2030,SC2031 # It takes each test for a subshell.
load common

# The options that choose an address: none on InfiniBand, where a LID is enough.
address() {
  case $UROCE_PROFILE in
    mlx5-ib | hfi1) ;;
    mlx5 | qedr | bnxt_re) echo "$1" 3 ;;
    cxgb4) echo "$1" 0 ;;
    *) echo "$1" 1 ;;
  esac
}

pingpong() {
  read -ra words <<<"$(address -g)"
  pair "ibv_$1_pingpong" "${words[@]}" -n 20 "${@:2}"
}

perftest() {
  read -ra words <<<"$(address -x)"
  COMPLAINT=error hurried pair "ib_$1" -F "${words[@]}" -n 20 "${@:2}" &&
    has_figures
}

# fails RULE COMMAND...
fails() {
  run -1 "${@:2}"
  grep -qF "error[$1]" client.log server.log
}

@test "RC passes on every NIC" {
  for UROCE_PROFILE in mlx5 mlx5-ib mana qedr hfi1 irdma rxe bnxt_re ionic; do
    export UROCE_PROFILE
    # It asks whether the QP has inline data, which mana does not answer.
    COMPLAINT='error.[^u]' pingpong rc -c
    for name in send_bw write_bw read_bw; do perftest "$name"; done
    for name in send_lat write_lat; do
      # An E810 has less inline data than the 220 bytes or more that perftest 4.5 asks for. 25.01 knows its limit.
      if [ "$UROCE_PROFILE" = irdma ]; then fails queue-capacity perftest "$name" -I 220; else perftest "$name"; fi
    done
  done
}

@test "the other kinds pass where the NIC has them, and are refused elsewhere" {
  while read -r UROCE_PROFILE offered; do
    export UROCE_PROFILE
    for kind in uc ud srq; do
      if [[ $offered == *$kind* ]]; then pingpong "$kind"; else fails unsupported pingpong "$kind"; fi
    done
    if [[ $offered == *atomic* ]]; then perftest atomic_lat; else fails send-opcode perftest atomic_lat; fi
  done <<END
mlx5 uc ud srq atomic
mlx5-ib uc ud srq atomic
hfi1 uc ud srq atomic
rxe uc ud srq atomic
qedr srq atomic
irdma ud
bnxt_re ud srq
ionic ud atomic
mana
END
}

@test "an E810 passes with less inline data, and ConnectX has XRC" {
  UROCE_PROFILE=irdma perftest write_lat -I 101
  UROCE_PROFILE=mlx5 perftest write_bw -c XRC
}

@test "between hosts, each kind of port connects by GID" {
  NETWORK=ipv4 UROCE_PROFILE=mlx5 pingpong rc
  NETWORK=ipv4 UROCE_PROFILE=mlx5-ib pingpong rc -g 0
  NETWORK=ipv4 UROCE_PROFILE=hfi1 pingpong ud -g 0
  NETWORK=wire UROCE_PROFILE=mlx5-ib pingpong rc
}

@test "RoCE refuses a connection by LID" {
  UROCE_PROFILE=mlx5 fails grh-required pair ibv_rc_pingpong
}

@test "vendor libraries decline the device under their own vendor's identity, without vendor_verbs" {
  run -0 uroce run --profile mlx5 --set vendor_verbs=false -- /usr/bin/python3 -c '
import ctypes
verbs, mlx5, efa = (ctypes.CDLL(f"lib{name}.so.1", use_errno=True) for name in ("ibverbs", "mlx5", "efa"))
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = mlx5.mlx5dv_open_device.restype = ctypes.c_void_p
device = ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])
context, answer = ctypes.c_void_p(verbs.ibv_open_device(device)), ctypes.create_string_buffer(1024)
print(mlx5.mlx5dv_is_supported(device) & 0xff, mlx5.mlx5dv_open_device(device, answer),
      mlx5.mlx5dv_query_device(context, answer), efa.efadv_query_device(context, answer, 64))'
  [ "$output" = "0 None 0 95" ]
}

@test "a program that is linked with libmlx5 can query a ConnectX, even without vendor_verbs" {
  cc -x c - -o mlx5_query -lmlx5 -libverbs <<'END'
#include <infiniband/mlx5dv.h>
#include <stdio.h>
int main(void) {
  struct mlx5dv_context answer = {.version = 1, .flags = 2, .comp_mask = 3};
  int result = mlx5dv_query_device(ibv_open_device(*ibv_get_device_list(NULL)), &answer);
  printf("%d: %d %d %d", result, answer.version, (int)answer.flags, (int)answer.comp_mask);
}
END
  for profile in mlx5 mlx5-ib; do
    run -0 uroce run --profile $profile --set vendor_verbs=false -- ./mlx5_query
    [ "$output" = "0: 0 0 0" ]
  done
  for profile in generic irdma; do
    run -0 uroce run --profile $profile -- ./mlx5_query
    [ "$output" = "95: 1 2 3" ]
  done
}

@test "iWARP connects only through librdmacm" {
  UROCE_PROFILE=cxgb4 fails iwarp-needs-cm pingpong rc
}
