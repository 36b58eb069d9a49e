load common

SAMPLES=${DEVINFO_SAMPLES:-$BATS_TEST_DIRNAME/../../../shared/devinfo}

# The first device's limits, one a line. Tag matching and work queues are not offered, so their limits are left out.
limits() {
  awk '/^hca_id/ && seen++ { exit }
       $1 ~ /^(max_.*|.*_tbl_len|vendor_.*|phys_port_cnt|page_size_cap|atomic_cap|link_layer|active_mtu|num_comp_vectors|fw_ver):$/ &&
       $1 !~ /tso|rwq|wq_type|rndv|num_tags|max_ops/ && !had[$1]++ { print $1, $2 }
       /device memory/ { print $NF }' | sort
}

# same_limits ORIGINAL PROFILE
same_limits() {
  limits <"$1" >wanted
  [ "$(wc -l <wanted)" -gt 15 ]
  uroce run --quiet --profile "$2" -- ibv_devinfo -v | limits | comm -23 wanted - >lost
  cat lost
  [ ! -s lost ]
}

# Each is one way in which people save or paste the text.
# shellcheck disable=SC2016 # Backticks and prompts are meant as they stand.
RESAVINGS=(
  'cat'
  'expand'
  "sed 's/^[ \t]*//; s/[ \t]\+/ /g'"
  "sed 's/\$/\r/; 1s/^/\xef\xbb\xbf/'"
  "sed 's/^/> > /; 1i On Monday, max_qp: was asked about'"
  'sed -e "1i \$ ibv_devinfo -v" -e "1i \`\`\`text" -e "\$a \`\`\`"'
  "sed '/max_/s/\$/  # was 7/; /max_sge/s/#/<-- max_qp:/'"
  "sed '/guid\|GID/s/[0-9a-f]\{4\}/xxxx/g'"
  "sed 's/^/2025-01-01T10:00:00Z node1: /; s/\t/\xc2\xa0 /g'"
)

check_resavings() {
  for resave in "${RESAVINGS[@]}"; do
    echo "$1: $resave"
    sh -c "$resave" <"$1" >paste.txt
    uroce profile import <paste.txt >imported.toml 2>notes
    same_limits "$1" imported.toml
  done
  same_limits "$1" paste.txt
}

@test "each published sample gives its limits, however it was saved" {
  [ -d "$SAMPLES" ] || skip "the samples are not at $SAMPLES; set DEVINFO_SAMPLES"
  for sample in "$SAMPLES"/*.txt; do check_resavings "$sample"; done
}

@test "each published short paste finds its vendor's profile and its link layer" {
  [ -d "$SAMPLES/more" ] || skip "the samples are not at $SAMPLES/more; set DEVINFO_SAMPLES"
  for sample in bnxt-re-short:bnxt_re connectx4lx-cut:mlx5 connectx7-bond-short:mlx5; do
    uroce profile import "$SAMPLES/more/${sample%:*}.txt" >imported.toml 2>notes
    grep -qx "extends = \"${sample#*:}\"" imported.toml
    grep -q "missing, and assumed from ${sample#*:}: " notes
    uroce run --profile imported.toml -- ibv_devinfo | grep -E 'link_layer:\s+Ethernet'
  done
}

@test "an unspecified transport is EFA's only if the vendor is Amazon" {
  uroce run --profile efa -- ibv_devinfo -v >efa.txt
  uroce profile import efa.txt | grep -x 'extends = "efa"'
  sed 's/0x1d0f/0x1137/' efa.txt >other.txt
  uroce profile import other.txt >imported.toml 2>notes
  grep -q "the transport is unspecified, and the device is no EFA" notes
  uroce run --profile imported.toml -- ibv_devinfo | grep -E 'link_layer:\s+Ethernet'
}

@test "each built-in NIC's own output leads back to it" {
  for name in $(uroce profile list | cut -d ' ' -f 1); do
    uroce run --profile "$name" -- ibv_devinfo -v >own.txt
    uroce profile import own.txt >imported.toml
    grep -qx "extends = \"$name\"" imported.toml
    uroce run --profile imported.toml -- ibv_devinfo -v | diff own.txt -
    run -1 grep -E '^(max_send_sge|max_inline_data|qp_types|rules)' <(uroce profile diff "$name" imported.toml)
  done
  check_resavings own.txt
}

@test "a paste that is cut short says what was assumed" {
  uroce run --profile qedr --set max_sge=2 -- ibv_devinfo -v | sed '/max_sge:/q' >cut.txt
  run -0 --separate-stderr uroce profile import cut.txt
  # shellcheck disable=SC2154 # bats sets it.
  [[ $stderr == *"missing, and assumed from qedr: max_sge_rd = 2; max_cq = 17136"* ]]
  [[ $output =~ "max_sge = 2"\ +"# seen" && $output =~ "max_cq = 17136"\ +"# assumed" ]]
  head -c -1 cut.txt | uroce profile import 2>&1 | grep -q "may be cut short"
}

@test "of several devices that differ it takes the first and says so, or the one named" {
  uroce run --profile irdma --device-name one -- ibv_devinfo -v >two.txt
  uroce run --profile hfi1 --device-name two -- ibv_devinfo -v >>two.txt
  run -0 uroce profile import two.txt
  [[ $output == *"one, two differ; took the first"* && $output == *'extends = "irdma"'* ]]
  run -0 uroce profile import --device two two.txt
  [[ $output != *differ* && $output == *'extends = "hfi1"'* ]]
  run -125 uroce profile import --device three two.txt
  [[ $output == *"it has one, two"* ]]
}

@test "output without -v gives the built-in profile of its vendor and part" {
  for name in $(uroce profile list | cut -d ' ' -f 1); do
    uroce run --profile "$name" -- ibv_devinfo >short.txt
    run -0 uroce profile import short.txt
    [[ $output == *"all of them are assumed"* && $output =~ max_qp\ =\ [0-9]+\ +"# assumed" ]]
    [[ $output == *"extends = \"$name\""* ]]
    uroce run --profile short.txt -- ibv_devinfo | diff short.txt -
  done
}

@test "other text is refused" {
  run -125 uroce profile import <<<"$(uroce run -- ibv_devinfo | grep -v vendor_id)"
  [[ $output == *"add -v"* ]]
  run -125 uroce profile import <<<'No IB devices found'
  [[ $output == *"holds no output of"* ]]
}
