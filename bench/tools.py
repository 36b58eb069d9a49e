"""Runs one benchmark program and reads its figure: microseconds for latency, MiB a second for bandwidth."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

SECONDS_PER_RUN = 60
ROOT = Path(__file__).resolve().parent.parent


class BenchError(Exception):
    pass


@dataclass(frozen=True)
class Load:
    size: int
    iterations: int
    is_latency: bool


class Manner(Enum):
    PLAIN = ""
    EVENTS = "events"
    ONE_CORE = "one core"
    TWO_USERS = "two users"
    SRD = "SRD"


@dataclass(frozen=True)
class Subject:
    """A build of uroce and its choice of memory: one column of a table."""
    build: Path
    programs: Path  # Ours, also under a baseline.
    is_mapped: bool = False
    is_baseline: bool = False

    @property
    def label(self) -> str:
        if self.is_baseline:
            return "Baseline, mapped" if self.is_mapped else "Baseline"
        return "Mapped" if self.is_mapped else "Default"

    def run(self, *options: str) -> list[str]:
        memory = ["--memory", "share"] if self.is_mapped else []
        netdev = ["--netdev", "net0"] if on_two_hosts() else []
        return [str(self.build / "bin/uroce"), "run", *memory, *netdev, *options, "--"]

    def run_threaded(self, *options: str) -> list[str]:
        """The idle thread is the program's alone, not the launcher's."""
        library = self.programs / "libidle_thread.so"
        if not library.exists():  # The loader would go on without it.
            raise BenchError(f"{library} is not built")
        return [*self.run(*options), "sh", "-c", 'LD_PRELOAD="$LD_PRELOAD $0" exec "$@"', str(library)]


def cpus() -> tuple[int, int]:
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise BenchError("two CPUs are needed, one for each end")
    return allowed[0], allowed[1]


def on_cpus(*chosen: int) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, chosen))]


def unprivileged() -> list[str]:
    """Root, also of a user namespace, loses every capability."""
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def as_user(user: int) -> list[str]:
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]


def can_change_user() -> bool:
    """Root of a user namespace cannot."""
    return os.geteuid() == 0 and "4294967295" in Path("/proc/self/uid_map").read_text(encoding="ascii")


@contextmanager
def readable_copy(subject: Subject) -> Iterator[Subject]:
    """For another user or a guest, who cannot see into the build."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for part in "bin", "lib":
            shutil.copytree(subject.build / part, Path(folder, part), symlinks=True)
        shutil.copy(subject.programs / "libidle_thread.so", folder)
        yield Subject(Path(folder), Path(folder))


@contextmanager
def no_loss() -> Iterator[None]:
    """Under two-hosts --loss. Datagrams are still cut into packets."""
    def set_table(words: str) -> None:
        for host in "HOST_A", "HOST_B":
            output_of(["nsenter", f"--net={os.environ[host]}", "nft", f"add table inet loss {words}"])

    set_table("{ flags dormant; }")
    try:
        yield
    finally:
        set_table("")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # As the servers do: a port may be in TIME_WAIT at one address only.
        port: int = probe.getsockname()[1]
        return port


def output_of(command: list[str], seconds: int = SECONDS_PER_RUN) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as error:
        raise BenchError(str(error)) from error
    if done.returncode != 0:
        raise BenchError(f"{' '.join(command)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def on_two_hosts() -> bool:
    return "HOST_B" in os.environ


def client_output(server_words: list[str], client_words: list[str] | None = None,
                  manner: Manner = Manner.PLAIN) -> str:
    """Runs a server and its client, each on a CPU of its own. Under two-hosts, the client is on host B."""
    port = free_port()
    places = cpus()[:1] * 2 if manner is Manner.ONE_CORE else cpus()
    users = [as_user(60_001), as_user(60_002)] if manner is Manner.TWO_USERS else [unprivileged()] * 2
    server_command, client_command = (
        [*user, *on_cpus(cpu), *words, "-p", str(port)]
        for user, cpu, words in zip(users, places, (server_words, client_words or server_words)))
    if on_two_hosts():
        client_command[:0] = ["nsenter", f"--net={os.environ['HOST_B']}"]
    if client_words is None:
        client_command.append(server_address())
    with subprocess.Popen(server_command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + SECONDS_PER_RUN
            while not output_of(["ss", "-Hltn", f"sport = :{port}"]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{' '.join(server_command)} did not start listening")
                time.sleep(0.02)
            return output_of(client_command)
        finally:
            server.kill()


def server_address() -> str:
    return "192.0.2.1" if on_two_hosts() else "127.0.0.1"


def figure(output: str, column: int) -> float:
    """From the last line that begins with a number."""
    rows = [words for words in map(str.split, output.splitlines()) if words and words[0][0].isdigit()]
    if not rows or len(rows[-1]) <= column or not float(rows[-1][column]) > 0:
        raise BenchError(f"the figure is missing or zero in:\n{output}")
    return float(rows[-1][column])


def named_figures(command: list[str]) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, output_of(command).splitlines())}


def perftest_words(program: str, load: Load) -> list[str]:
    """It prints only its average, with more digits than its table has."""
    return [program, "-F", "-s", str(load.size), "-n", str(load.iterations),
            "--output", "latency" if load.is_latency else "bandwidth"]


def perftest(subject: Subject, program: str, load: Load, manner: Manner = Manner.PLAIN) -> float:
    srd = ["-c", "SRD", "-x", "0"]
    words = [*perftest_words(program, load), *{Manner.EVENTS: ["-e"], Manner.SRD: srd}.get(manner, [])]
    options = ["--profile", "efa"] if manner is Manner.SRD else []
    with readable_copy(subject) if manner is Manner.TWO_USERS else nullcontext(subject) as usable:
        return figure(client_output([*usable.run_threaded(*options), *words], manner=manner), 0)


def ucx(test: str, load: Load, manner: Manner = Manner.PLAIN) -> float:
    transports = ["UCX_TLS=tcp", "UCX_NET_DEVICES=net0"] if on_two_hosts() else ["UCX_TLS=sm,self"]
    waiting = ["-E", "sleep"] if manner in (Manner.EVENTS, Manner.ONE_CORE) else []  # Polling, it never gives way.
    return ucx_perftest(["env", *transports], ["-t", test, *waiting], load, manner)


def ucx_on_connectx(subject: Subject, transports: str, test: str, load: Load) -> float:
    device = subject.run("--profile", "mlx5", "--require-traffic")
    return ucx_perftest(["env", f"UCX_TLS={transports}", *device], ["-t", test], load, Manner.PLAIN)


def ucx_perftest(launcher: list[str], options: list[str], load: Load, manner: Manner) -> float:
    command = [*launcher, "ucx_perftest", "-f", *options, "-s", str(load.size), "-n", str(load.iterations)]
    output = client_output(command, manner=manner)
    return figure(output, 3 if load.is_latency else 5)  # The averages over the whole run.


def iperf3() -> float:
    output = client_output(["iperf3", "-s", "-1"], ["iperf3", "-c", server_address(), "-t", "1", "--json"])
    return figure(str(json.loads(output)["end"]["sum_received"]["bits_per_second"] / 8 / 2**20), 0)


def floor(programs: Path, what: str, load: Load) -> float:
    words = map(str, (load.size, *reversed(cpus())))  # It copies on the CPU that a client has.
    microseconds = figure(output_of([*unprivileged(), str(programs / "floor"), what, *words]), 0)
    return microseconds if load.is_latency else load.size / microseconds * 1e6 / 2**20


def own_program(subject: Subject, name: str, *words: object, options: tuple[str, ...] = ()) -> list[str]:
    """The command for one of this folder's programs. They enter host B themselves, which takes capabilities."""
    return [*([] if on_two_hosts() else unprivileged()), *on_cpus(*cpus()), *subject.run_threaded(*options),
            str(subject.programs / name), *map(str, words)]


def mpi(subject: Subject, exchange: str, ranks: int, load: Load, transports: str) -> float:
    """Open MPI over these transports of UCX, on two CPUs. Its ranks have threads of their own."""
    settings = [f"UCX_TLS={transports},self", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                "OMPI_MCA_pml=ucx", "OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any"]
    device = subject.run("--require-traffic") if "rc_v" in transports else []
    alone = [str(ROOT / "scripts/cluster"), "1"]  # mpirun needs a host name that resolves.
    places = ["--bind-to", "hwthread"] if ranks == 2 else ["--bind-to", "none", "--oversubscribe"]
    job = ["mpirun.openmpi", "-n", str(ranks), "-host", "localhost:2", "--use-hwthread-cpus", *places]
    program = [str(subject.programs / "mpi_loop"), exchange, str(load.size), str(load.iterations)]
    return figure(output_of([*alone, *unprivileged(), *on_cpus(*cpus()), "env", *settings, *device, *job, *program]), 0)
