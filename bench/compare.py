"""uroce beside its peers: stock perftest, connections and MPI."""

import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tools
from tables import Rows, at_least, at_most, figure_text, median_by, size_text
from tools import Load, Manner


@dataclass(frozen=True)
class Comparison:
    program: str  # Of perftest, or READER.
    load: Load
    peers: str  # Tests of ucx_perftest, iperf3, or copies of bench/floor. Of several, the slowest counts.
    target: float | None = None
    manner: Manner = Manner.PLAIN

    def title(self) -> str:
        name = self.program if self.program == READER else f"`{self.program}`"
        return ", ".join(filter(None, [name, size_text(self.load.size), self.manner.value]))

    def verdict(self, ours: float, ratio: float) -> str:
        if self.target is None:
            return ""
        if self.manner is Manner.ONE_CORE:
            return at_most(self.target, ours, " µs")
        return (at_most if self.load.is_latency else at_least)(self.target, ratio)


def ping(size: int, iterations: int) -> Load:
    return Load(size, iterations, is_latency=True)


def stream(size: int, iterations: int) -> Load:
    return Load(size, iterations, is_latency=False)


READER = "SEND to a receiver that reads it"

ONE_HOST = [
    Comparison("ib_write_lat", ping(8, 1_000_000), "ucp_put_lat floor", 1.5),
    Comparison("ib_send_lat", ping(8, 1_000_000), "tag_lat", 1.0),
    Comparison("ib_write_bw", stream(8, 5_000_000), "ucp_put_bw", 0.7),
    Comparison("ib_send_bw", stream(8, 3_000_000), "tag_bw", 1.0),
    *(Comparison(program, stream(size, 2**33 // size), "memcpy", 0.9)
      for program in ("ib_write_bw", "ib_read_bw") for size in (65536, 2**20)),
    Comparison("ib_send_bw", stream(65536, 60_000), "tag_bw", 2.0),
]
COPIED = [
    Comparison("ib_send_lat", ping(8, 500_000), "tag_lat", 1.5, Manner.COPIED),
    Comparison("ib_send_lat", ping(4096, 200_000), "tag_lat", 1.5, Manner.COPIED),
    Comparison("ib_send_bw", stream(65536, 40_000), "tag_bw", 1.0, Manner.COPIED),
    Comparison("ib_write_bw", stream(8, 150_000), "process_vm_writev", 0.834, Manner.COPIED),
    Comparison("ib_write_bw", stream(65536, 40_000), "process_vm_writev", 0.834, Manner.COPIED),
]
UNFLATTERING = [
    Comparison(READER, stream(65536, 40_000), "tag_bw"),
    Comparison("ib_send_lat", ping(8, 5000), "tag_lat", None, Manner.EVENTS),
    Comparison("ib_send_lat", ping(8, 20_000), "tag_lat", 10, Manner.ONE_CORE),
]
WIRE_STREAMS = [Comparison(program, stream(65536, 21_000), "iperf3", 1.0) for program in ("ib_write_bw", "ib_read_bw")]
WIRE = [
    *WIRE_STREAMS,
    Comparison("ib_send_lat", ping(8, 40_000), "tag_lat", 1.0),
    Comparison("ib_write_bw", stream(8, 100_000), "ucp_put_bw", 2.0),
    Comparison("ib_write_bw", stream(4096, 60_000), "ucp_put_bw", 2.0),
]
LOSSY_WIRE = [Comparison("ib_write_bw", stream(65536, 4000), "iperf3")]

# Each with how many times faster than TCP it should be.
MPI_TARGETS = {ping(8, 50_000): 5.0, ping(2**20, 1000): 1.5}


def our_figure(build: Path, comparison: Comparison) -> float:
    if comparison.program == READER:
        return tools.named_figures(build, "crowd", "reader", comparison.load.iterations)["bytes_a_second"] / (1 << 20)
    return tools.perftest(build, comparison.program, comparison.load, comparison.manner)


def peer_figure(build: Path, peer: str, comparison: Comparison) -> float:
    if peer in ("floor", "memcpy", "process_vm_writev"):
        return tools.floor(build, comparison.load, peer)
    return tools.iperf3() if peer == "iperf3" else tools.ucx(peer, comparison.load, comparison.manner)


def take_sample(build: Path, comparison: Comparison) -> tuple[float, float, str]:
    """A virtual machine's CPUs move between near and far cores. Figures from before and after do not compare."""
    def distance() -> float:
        return tools.floor(build, ping(8, 50_000))

    for _ in range(4):
        distances = [distance()]
        ours = our_figure(build, comparison)
        distances.append(distance())
        peers = sorted((peer_figure(build, peer, comparison), peer) for peer in comparison.peers.split())
        distances.append(distance())
        if max(distances) < 1.5 * min(distances):
            break
    theirs, slowest = peers[-1 if comparison.load.is_latency else 0]
    return ours, theirs, slowest


def side_by_side(build: Path, rounds: int, comparisons: list[Comparison]) -> Rows:
    samples = [[take_sample(build, comparison) for comparison in comparisons] for _ in range(rounds)]
    rows = [["Over uroce", "Ours", "Against", "Theirs", "Ratio", "Range", "Target"]]
    for index, comparison in enumerate(comparisons):
        measured = [one_round[index] for one_round in samples]
        ours, theirs, peer = median_by(lambda sample: sample[0] / sample[1], measured)
        ratios = [sample[0] / sample[1] for sample in measured]
        rows.append([comparison.title(), figure_text(ours, comparison.load), f"`{peer}`",
                     figure_text(theirs, comparison.load), f"{ours / theirs:.2f}",
                     f"{min(ratios):.2f} to {max(ratios):.2f}", comparison.verdict(ours, ours / theirs)])
    return rows


def connections(build: Path, rounds: int) -> Rows:
    ours, tcp = median_by(lambda sample: sample[0] / sample[1], [tools.connections(build) for _ in range(rounds)])
    return [["Connect and disconnect, one host", "Ours", "TCP on loopback", "Ratio", "Target"],
            ["librdmacm, with a QP each", f"{ours:.0f}/s", f"{tcp:.0f}/s", f"{ours / tcp:.2f}",
             at_least(2000, ours, "/s")]]


def mpi(build: Path, rounds: int) -> Rows:
    rows = [["MPI ping-pong, one host", "Ours", "UCX over TCP", "UCX over shared memory", "TCP / ours", "Target"]]
    for load, target in MPI_TARGETS.items():
        samples = [[tools.mpi_pingpong(build, load, transports) for transports in ("rc_v,ud_v", "tcp", "sm")]
                   for _ in range(rounds)]
        middle = median_by(lambda sample: sample[1] / sample[0], samples)
        ratio = middle[1] / middle[0]
        rows.append([size_text(load.size), *(figure_text(value, load) for value in middle), f"{ratio:.2f}",
                     at_least(target, ratio)])
    return rows


def against_rxe(build: Path, _rounds: int) -> Rows:
    """One round, since emulation is slow."""
    loads = {"ib_write_lat": ping(8, 5000), "ib_write_bw": stream(65536, 2000)}
    with tempfile.TemporaryDirectory() as share:
        for folder in "bin", "lib":
            shutil.copytree(build / folder, Path(share, folder), symlinks=True)
        script = []
        for program, load in loads.items():
            for run in list[str](), [f"{share}/bin/uroce", "run", "--"]:
                end = shlex.join([*run, *tools.perftest_words(program, load)])
                script += [f"taskset -c 0 {end} >/dev/null &", "until ss -Hltn | grep -q :18515; do sleep 0.1; done",
                           f"taskset -c 1 {end} 127.0.0.1 >>{share}/figures", "wait"]
        tools.output_of([str(tools.ROOT / "tests/interop/rxe-guest"), "--share", share, "sh", "-ec", "\n".join(script)])
        figures = [tools.figure(line, 0) for line in Path(share, "figures").read_text(encoding="utf-8").splitlines()]
    rows = [["In one emulated guest", "Ours", "Linux's rxe", "Times better", "Target"]]
    for (program, load), rxe, ours in zip(loads.items(), figures[::2], figures[1::2], strict=True):
        ratio = rxe / ours if load.is_latency else ours / rxe
        rows.append([f"`{program}`, {size_text(load.size)}", figure_text(ours, load), figure_text(rxe, load),
                     f"{ratio:.1f}", at_least(5, ratio)])
    return rows
