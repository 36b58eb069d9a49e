load common

# reports PROFILE FIELD VALUE [OPTION...]
reports() {
  uroce run --profile "$1" "${@:4}" -- ibv_devinfo -v | grep -Eq "^\s*$2:\s+$3\$"
}

# refused WORDS <FILE
refused() {
  cat >bad.toml
  run -125 uroce run --profile bad.toml -- true
  [[ $output == *"$1"* ]]
}

@test "what show prints is the same NIC again, marks included" {
  [ "$(uroce profile list | wc -l)" = 13 ]
  for name in $(uroce profile list | cut -d ' ' -f 1); do
    uroce profile show "$name" >shown.toml
    uroce profile show shown.toml | diff shown.toml -
    diff <(uroce run --profile "$name" -- ibv_devinfo -v) <(uroce run --profile shown.toml -- ibv_devinfo -v)
    run -1 grep -Ev '^(#|\[|format|$)| # (seen|driver|assumed)$' shown.toml
  done
  run -0 uroce profile show mana
  [[ $output =~ $'\n'"max_qp = "[0-9]+\ +"# assumed" && $output =~ "max_srq = 0"\ +"# driver" && $output == *import* ]]
}

@test "a file extends another, and an old one takes defaults" {
  mkdir -p nics
  printf '\357\273\277extends = "qedr"\r\nmax_qp = 77 # our card\r\n' >nics/base.toml
  printf 'format = 1\nextends = "base.toml"\nmax_sge = 2\n' >nics/mine.toml
  run -0 uroce run --profile nics/mine.toml -- sh -c 'cd / && ibv_devinfo -v'
  [[ $output =~ max_qp:[[:space:]]+77 && $output =~ max_sge_rd:[[:space:]]+2 && $output == *0x1077* ]]
  uroce profile show nics/mine.toml >flat.toml
  reports flat.toml max_sge 2
  echo 'max_cq = 9' >old.toml
  reports old.toml max_sge 30
  echo 'max_cq = 9' | "$UROCE" run --profile /dev/stdin -- sh -c 'ibv_devinfo -v' | grep -Eq 'max_cq:\s+9$'
}

@test "--set takes numbers, words, lists and rules" {
  reports mlx5 max_sge 4 --set max_sge=4
  reports mana max_qp_wr 9000 --set max_qp_wr=9000
  uroce profile show mana --set max_qp_wr=9000 --set max_sge=40 >larger.toml
  reports larger.toml max_qp_wr 9000
  reports larger.toml max_sge 40
  reports cxgb4 max_sge 2 --set max_send_sge=2
  reports generic max_mr_size 0xffffffffffffffff --set max_mr_size=0xffffffffffffffff
  reports generic link_layer InfiniBand --set 'qp_types=[RC,UD]' --set link_layer=infiniband
  reports mana atomic_cap 'ATOMIC_GLOB \(2\)' --set atomic_cap=GLOB
  run -1 uroce run --set rules.queue-capacity=E2BIG -- ibv_rc_pingpong -r 99999
  [[ $output == *"returned E2BIG"* ]]
}

@test "a mistake names its place and its cause" {
  refused "bad.toml:2: a profile has no key 'max_qp_wrs'; the nearest is 'max_qp_wr'" <<<$'\nmax_qp_wrs = 1'
  refused "the nearest is 'rules.send-state'" <<<$'[rules]\nsend-stat = "EINVAL"'
  refused "bad.toml:1: max_sge must be a whole number from 1 to 128, not 129" <<<'max_sge = 129'
  refused "max_qp must be a whole number" <<<'max_qp = -1'
  refused "bad.toml:2) is at odds with max_sge = 2 (" <<<$'max_sge = 2\nmax_sge_rd = 3'
  refused "iWARP runs on Ethernet" <<<$'extends = "hfi1"\ntransport = "iWARP"'
  refused "qp_types takes RC, UC, UD, XRC, not \"RAW_PACKET\"" <<<'qp_types = ["RAW_PACKET"]'
  refused "rules.cq-size takes an error name such as EINVAL, not '-EINVAL'" <<<'rules.cq-size = "-EINVAL"'
  refused "format is 2, and this uroce reads format 1" <<<'format = 2'
  refused "extends leads in a circle" <<<'extends = "bad.toml"'
  refused "bad.toml:1: neither TOML nor" <<<'max_qp 4'
  refused "it is empty" </dev/null
  head -c 1048577 /dev/zero | refused "larger than 1 MiB"
  run -125 uroce profile import /dev/zero
  [[ $output == *"larger than 1 MiB"* ]]
  run -125 uroce run --fault other -- true
  [[ $output == *"no fault 'other'"* ]]
}

@test "diff prints only what differs" {
  run -0 uroce profile diff mlx5 qedr
  [[ $output =~ max_send_sge\ +30\ +4 && $output =~ rules.send-state\ +ENOMEM\ +-EINVAL && $output != *link_layer* ]]
  run -0 uroce profile diff rxe rxe
  [ "${#lines[@]}" = 1 ]
}

@test "the caps-query fault opens the device with its driver's defaults, and says so" {
  run -0 uroce run --profile mana --fault caps-query -- ibv_devinfo -v
  [[ $output =~ max_qp_wr:[[:space:]]+256$'\n' && $output == *"warning[caps-query]"* ]]
}

# These were printed by `uroce profile show` at the first release.
@test "a file of format 1 keeps every value that it states" {
  for file in "$BATS_TEST_DIRNAME"/format-1/*.toml; do
    uroce profile show "$file" >now.toml
    run -1 grep -vxFf now.toml <(grep ' = ' "$file")
    depth=$(awk '$1 == "max_cqe" { print $3; exit }' "$file")
    uroce run --profile "$file" -- ibv_devinfo -v | grep -E "max_cqe:\s+$depth$"
  done
}

@test "the manual has the table that the files give, and names every key" {
  local manual=$BATS_TEST_DIRNAME/../../docs/profiles.md
  diff <(sed -n '/^| Key | generic/,/^$/p' "$manual") <(uroce profile table && echo)
  for key in $(uroce profile diff mana mlx5 | cut -d ' ' -f 1 | grep -v -e KEY -e '\.'); do
    grep -qF "\`$key\`" "$manual"
  done
}
