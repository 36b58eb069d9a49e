# shellcheck disable=SC2030,SC2031 # It takes each test for a subshell.
load common

@test "run passes on the exit status and signals" {
  run -7 uroce run -- sh -c 'exit 7'
  run -143 uroce run sh -c 'kill -TERM $$'
}

@test "run has statuses of its own for a program that cannot start" {
  run -127 uroce run -- ./no-such-program
  [[ $output == *"cannot run './no-such-program'"* ]]
  run -126 uroce run -- /dev/null
  run -125 uroce run
}

@test "the program's words are never taken for ours" {
  run -0 uroce run --quiet --devices 2 printf '%s|' --help --memory -- '' 'a b' '[x,y]'
  [ "$output" = "--help|--memory|--||a b|[x,y]|" ]
}

refused() {
  local words=$1
  shift
  run -125 uroce run "$@" -- touch started
  [[ $output == *"$words"* && ! -e started ]]
}

@test "a bad option is refused before the program starts" {
  refused "auto, copy or share, not 'fast'" --memory fast
  refused "from 1 to 16, not '17'" --devices 17
  refused "no key 'max_sg'" --set max_sg=4
  refused "max_sge must be a whole number from 1 to 128" --set max_sge=0
  refused "'max_sge' is not KEY=VALUE" --set max_sge
  refused "no profile is named 'other'" --profile other
  refused "letters, digits" --device-name a/b
  refused "No such file or directory" --log /no/such/folder/log
  refused "no network interface 'nope0'" --netdev nope0
  refused "auto or wire, not 'fast'" --transport fast
  refused "add --netdev" --vlan 5
  refused "from 1 to 4094" --netdev lo --vlan 5000
  refused "--colour" --colour
}

@test "a bad variable is explained by the library" {
  eval "$(uroce env)"
  UROCE_MEMORY=fast run -1 ibv_devices
  [[ $output == *"error[bad-setting]"* ]]
}

@test "settings reach the program's children" {
  run -0 uroce run --devices 2 --device-name mlx5_3 --set max_sge=4 --set max_qp=9 -- sh -c 'ibv_devinfo -v -d mlx5_4'
  [[ $output =~ max_sge:[[:space:]]+4$'\n' && $output =~ max_qp:[[:space:]]+9$'\n' ]]
}

@test "explanations can be redirected or silenced" {
  run -1 uroce run --log said.log -- ibv_rc_pingpong -r 99999
  [[ $output != *uroce:* ]]
  grep -q "cap.max_recv_wr is 99999, max_qp_wr is 32768" said.log
  run -1 uroce run --quiet -- ibv_rc_pingpong -r 99999
  [[ $output != *uroce:* ]]
}

@test "env gives the same device, and keeps odd text intact in each format" {
  local log="$WORK/it's \"\$HOME\" \\ here"
  run -0 sh -c "$(uroce env --log "$log"); ibv_devices && printenv UROCE_LOG"
  [[ $output == *uroce0* && ${lines[-1]} == "$log" ]]
  uroce env --log "$log" --format github | grep -qxF "UROCE_LOG=$log"
  uroce env --log "$log" --format docker | grep -qxF "ENV UROCE_LOG=\"$WORK/it's \\\"\\\$HOME\\\" \\\\ here\""
}

@test "the user's own preloads stay, and nesting adds nothing" {
  LD_PRELOAD=libm.so.6 run -0 uroce run -- "$UROCE" run -- printenv LD_PRELOAD
  [[ $output == *:libm.so.6 && $output != *libibverbs.so.1*libibverbs.so.1* ]]
}

@test "a prefix with a space in its path works" {
  cp -a moved "with space"
  UROCE="$WORK/with space/bin/uroce" run -0 uroce run -- sh -c 'ibv_devices && ls /sys/class/infiniband/uroce0/ports'
  [[ $output == *uroce0* ]]
}

@test "a program that calls no verb gets no thread" {
  run -0 uroce run -- grep Threads /proc/self/status
  [ "$output" = $'Threads:\t1' ]
}
