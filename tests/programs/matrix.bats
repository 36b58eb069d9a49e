load common

@test "matrix runs every NIC that has RC, and fails if one does" {
  run -0 uroce matrix -- ibv_devinfo
  [ "$(grep -c ' pass ' <<<"$output")" = 12 ]
  [[ $output != *efa* ]]
  run -0 uroce matrix --profiles efa -- ibv_devinfo
  run -1 uroce matrix --profiles mana ibv_srq_pingpong -p "$(free_port)"
  [[ ${lines[1]} == "mana "*"exit 1"*"error[unsupported]: ibv_create_srq returned EOPNOTSUPP: max_srq is 0"* ]]
  # The server alone gets as far as its QP, and then waits for a client.
  run -1 uroce matrix --profiles generic --timeout 3 ibv_srq_pingpong -p "$(free_port)"
  [[ ${lines[1]} == "generic "*timeout* ]]
}

@test "the JUnit file holds any output as text" {
  # shellcheck disable=SC2016 # The program expands it.
  run -1 uroce matrix --profiles rxe,qedr --junit nics.xml -- sh -c '
    printf "<a> & \"b\" ]]> \033[1m \377 é\n"; [ "$UROCE_PROFILE" = rxe ] || kill -SEGV $$'
  run -0 /usr/bin/python3 -c '
import xml.etree.ElementTree as tree
suite = tree.parse("nics.xml").find("testsuite")
print(suite.get("tests"), suite.get("failures"), [case.get("name") for case in suite])
print(suite[1].find("failure").get("message"), ascii(suite[0].find("system-out").text))'
  [ "$output" = "2 1 ['rxe', 'qedr']
SIGSEGV '<a> & \"b\" ]]> ?[1m  \\xe9\\n'" ]
}

@test "a mistake in the options shows before any run, and a run leaves nothing behind" {
  run -125 uroce matrix --profiles mlx5,other -- touch started
  [[ $output == *"no profile is named 'other'"* && ! -e started ]]
  # shellcheck disable=SC2016 # The program expands it.
  run -0 uroce matrix --profiles mlx5 -- sh -c 'sleep 60 & echo $! >left'
  # Even after SIGKILL it needs the CPU to end.
  timeout 20 sh -c "while grep -qs '^State:.[RS]' /proc/$(<left)/status; do sleep 0.02; done"
}
