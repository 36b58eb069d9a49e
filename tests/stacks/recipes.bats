# shellcheck disable=SC2016 # The commands are expanded by the shell that runs them.
# The recipes of docs/ci.md for what clears the environment. Each test first shows that the recipe is needed.
load common

setup_file() {
  export TRANSFER=$BATS_FILE_TMPDIR/transfer
  gcc "$BATS_TEST_DIRNAME/transfer.c" -o "$TRANSFER" -lrdmacm -libverbs
}

@test "env -i" {
  run -1 alone uroce run -- env -i "$TRANSFER"
  run -0 alone env -i "$(command -v uroce)" run --require-traffic -- "$TRANSFER"
}

@test "sudo" {
  sudo -n true || skip "sudo would ask for a password"
  run -1 limited uroce run -- sudo unshare --net "$TRANSFER"
  run -0 limited sudo unshare --net "$(command -v uroce)" run --require-traffic -- "$TRANSFER"
}

# over_ssh COMMAND...: runs it where `ssh -F config server` logs in to an sshd on a pipe.
over_ssh() {
  # Only an sshd that is not root can do without a second user.
  alone sh -c 'mount --bind passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"' - "$@"
}

@test "ssh" {
  ssh-keygen -q -t ed25519 -N '' -f key
  echo "tester:x:1000:1000::$PWD:/bin/sh" >passwd
  printf '%s\n' "HostKey $PWD/key" "AuthorizedKeysFile $PWD/key.pub" "StrictModes no" >sshd_config
  printf '%s\n' "ProxyCommand /usr/sbin/sshd -i -f $PWD/sshd_config" "IdentityFile $PWD/key" "BatchMode yes" \
    "UserKnownHostsFile /dev/null" "StrictHostKeyChecking no" >config
  # The proxy stands for the other host, which never had our environment.
  sed -i 's/^ProxyCommand/& env -i/' config
  run -1 over_ssh uroce run -- ssh -F config server "$TRANSFER"
  run -0 over_ssh ssh -F config server "$(command -v uroce)" run --require-traffic -- "$TRANSFER"
  [[ $output == *"the data came back inverted"* ]]
}

@test "tox" {
  printf '%s\n' "[testenv]" "skip_install = true" "allowlist_externals = *" "commands = $TRANSFER" >tox.ini
  export VIRTUALENV_OVERRIDE_APP_DATA=$PWD/cache
  run ! alone uroce run -- tox -e py
  [[ $output == *"No such device"* ]]
  printf '%s\n' "passenv =" "  LD_PRELOAD" "  *SAN_OPTIONS" "  UROCE_*" >>tox.ini
  run -0 alone uroce run --require-traffic -- tox -e py
}
