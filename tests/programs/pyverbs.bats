load common

setup() {
  if [ ! -e /usr/share/doc/rdma-core/tests/__init__.py ]; then
    skip "dpkg is set up to drop /usr/share/doc, where python3-pyverbs keeps the suite"
  fi
  cd "$WORK" || return
  cp "$BATS_TEST_DIRNAME/run-pyverbs.py" .
  PATH=$PATH:/usr/sbin:/sbin # For devlink.
}

@test "rdma-core's own suite passes, but for the listed skips" {
  SECONDS_ALLOWED=500 uroce run --quiet -- /usr/bin/python3 run-pyverbs.py --dev uroce0 --gid 1 >outcomes.tsv
  grep -v '^#' "$BATS_TEST_DIRNAME/pyverbs-skips.tsv" | cut -f 1 | sed 's/.*/^&[^\t]*\tskip/' >expected
  run -1 grep -Ev -e $'\tpass' -e $'^test\t' -f expected outcomes.tsv
  [ "$(grep -c $'\tpass' outcomes.tsv)" -ge 140 ]
}

@test "so do its tests of EFA" {
  SECONDS_ALLOWED=300 uroce run --profile efa --quiet -- /usr/bin/python3 run-pyverbs.py --dev uroce0 --gid 0 --vendor efa >outcomes.tsv
  run -1 grep -Ev $'\t(pass|skip)|^test\t' outcomes.tsv
  [ "$(grep -c $'^test_efa.*\tpass' outcomes.tsv)" -ge 16 ]
}

@test "so do its tests of libmlx5, but for the listed skips" {
  SECONDS_ALLOWED=300 uroce run --profile mlx5 --quiet -- /usr/bin/python3 run-pyverbs.py --dev uroce0 --gid 3 --vendor mlx5 --only mlx5 >outcomes.tsv
  grep -v '^#' "$BATS_TEST_DIRNAME/pyverbs-mlx5-skips.tsv" | cut -f 1 | sed 's/.*/^&[^\t]*\tskip/' >expected
  run -1 grep -Ev -e $'\tpass' -e $'^test\t' -f expected outcomes.tsv
  [ "$(grep -c $'\tpass' outcomes.tsv)" -ge 33 ]
}
