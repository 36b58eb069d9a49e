"""uroce beside what a program would use otherwise."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, itemgetter
from pathlib import Path

import tools
from tables import Rows, figure_text, median_by, size_text
from tools import Load, Manner, Subject

CALL = "process_vm_writev"


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: Callable[[Subject], float]
    against: str
    theirs: Callable[[Subject], float]
    text: Callable[[float], str]


def ping(size: int, iterations: int) -> Load:
    return Load(size, iterations, is_latency=True)


def stream(size: int, iterations: int) -> Load:
    return Load(size, iterations, is_latency=False)


def peer_figure(peer: str, load: Load, manner: Manner, subject: Subject) -> float:
    if peer == CALL:
        return tools.floor(subject.programs, peer, load)
    return tools.iperf3() if peer == "iperf3" else tools.ucx(peer, load, manner)


def perftest(program: str, load: Load, peer: str, manner: Manner = Manner.PLAIN) -> Comparison:
    """`peer` is the bare call, iperf3, or a test of ucx_perftest."""
    return Comparison(", ".join(filter(None, [f"`{program}`", size_text(load.size), manner.value])),
                      lambda subject: tools.perftest(subject, program, load, manner),
                      f"`{peer}`", partial(peer_figure, peer, load, manner), partial(figure_text, load=load))


def srd(program: str, load: Load) -> Comparison:
    return replace(perftest(program, load, "", Manner.SRD), against="RC", theirs=perftest(program, load, "").ours)


def through_rings(test: str, load: Load) -> Comparison:
    def measure(transports: str, subject: Subject) -> float:
        return tools.ucx_on_connectx(subject, transports, test, load)

    return Comparison(f"`{test}` over `rc_x`, {size_text(load.size)}", partial(measure, "rc_x"),
                      "`rc_v`", partial(measure, "rc_v,ud_v"), partial(figure_text, load=load))


def reader(load: Load) -> Comparison:
    return Comparison(f"SEND to a receiver that reads it, {size_text(load.size)}",
                      lambda subject: byte_rate(subject, "crowd", "reader", load.iterations),
                      "`tag_bw`", lambda _: tools.ucx("tag_bw", load), partial(figure_text, load=load))


def event_loop(placement: str) -> Comparison:
    load = ping(64, 10_000)

    def measure(transport: str, subject: Subject) -> float:
        command = tools.own_program(subject, "events", transport, placement, load.iterations)
        return tools.named_figures(command)["microseconds"]

    return Comparison(f"Event loop, 64 B, {placement}", partial(measure, "verbs"),
                      "TCP", partial(measure, "tcp"), partial(figure_text, load=load))


def connections() -> Comparison:
    def measure(kind: str, subject: Subject) -> float:
        return tools.figure(tools.output_of(tools.own_program(subject, "connections", kind, 2000)), 0)

    return Comparison("Connect and disconnect", partial(measure, "cm"), "TCP", partial(measure, "tcp"),
                      "{:.0f}/s".format)


def mpi(exchange: str, ranks: int, load: Load) -> Comparison:
    def measure(transports: str, subject: Subject) -> float:
        return tools.mpi(subject, exchange, ranks, load, transports)

    title = "MPI ping-pong" if exchange == "pingpong" else f"MPI all-to-all, {ranks} ranks on 2 cores"
    return Comparison(f"{title}, {size_text(load.size)}", partial(measure, "rc_v,ud_v"),
                      "UCX shared memory", partial(measure, "sm"), partial(figure_text, load=load))


def byte_rate(subject: Subject, name: str, *words: object, options: tuple[str, ...] = ()) -> float:
    return tools.named_figures(tools.own_program(subject, name, *words, options=options))["bytes_a_second"] / 2**20


def cost_of(option: str) -> Comparison:
    """The program leaves its objects to the end of the process."""
    def microseconds(chosen: tuple[str, ...], subject: Subject) -> float:
        return 4096 / 2**20 / byte_rate(subject, "crowd", "sends", 300_000, options=chosen) * 1e6

    return Comparison(f"`{option}`, SEND, 4 KiB, 64 in flight", partial(microseconds, (option, "--allow", "leak")),
                      "A plain run", partial(microseconds, ()), partial(figure_text, load=ping(4096, 0)))


def crowd(what: str, count: int, many: str, one: str) -> Comparison:
    return Comparison(f"WRITE, 64 KiB, {count:,} {many}", lambda subject: byte_rate(subject, "crowd", what, count), one,
                      lambda subject: byte_rate(subject, "crowd", what, 1), partial(figure_text, load=stream(65536, 0)))


def bare_packets(mtu: int) -> Comparison:
    return Comparison("Bare packets, no uroce", lambda subject: byte_rate(subject, "packets", mtu),
                      "`iperf3`", lambda _: tools.iperf3(), partial(figure_text, load=stream(65536, 0)))


def under_loss(program: str) -> Comparison:
    lossy = perftest(program, stream(65536, 4000), "")

    def without(subject: Subject) -> float:
        with tools.no_loss():
            return lossy.ours(subject)

    return replace(lossy, against="No loss", theirs=without)


def slow_rounds(subjects: list[Subject], _rounds: int) -> Rows:
    rows = [["Of 50,000 round trips, those above 1.5 ms", *(subject.label for subject in subjects), "TCP"]]
    for placement in "pinned", "unpinned":
        runs = [*((subject, "verbs") for subject in subjects), (subjects[0], "tcp")]
        figures = [tools.named_figures(tools.own_program(subject, "events", transport, placement, 50_000))
                   for subject, transport in runs]
        rows.append([f"Event loop, 64 B, {placement}", *(f"{figure['slow_share']:.3%}" for figure in figures)])
    return rows


def rings(subjects: list[Subject], rounds: int) -> Rows:
    rows = [["Profile", "Half a round trip, 8 B", "Of a core, while idle"]]
    for profile in ("efa", "mlx5"):
        command = tools.own_program(subjects[0], "rings", profile, 10_000, options=("--profile", profile))
        figures = median_by(itemgetter("microseconds"), [tools.named_figures(command) for _ in range(rounds)])
        rows.append([f"`{profile}`", figure_text(figures["microseconds"], ping(8, 0)), f"{figures['idle_share']:.2%}"])
    return rows


# perftest spends a time that is quadratic in the count on its peak bandwidth, unless the count is above 20,000.
SMALL = [
    perftest("ib_send_lat", ping(8, 300_000), "tag_lat"),
    perftest("ib_send_bw", stream(8, 2_000_000), "tag_bw"),
    perftest("ib_write_bw", stream(8, 2_000_000), CALL),
    perftest("ib_read_lat", ping(8, 200_000), CALL),
    perftest("ib_write_lat", ping(8, 100_000), CALL),
]
LARGE = [perftest(f"ib_{verb}_bw", load, CALL)
         for load in (stream(65536, 40_000), stream(2**20, 2500)) for verb in ("write", "read", "send")]
EVENTS = [
    event_loop("pinned"),
    event_loop("unpinned"),
    perftest("ib_send_lat", ping(8, 5000), "tag_lat", Manner.EVENTS),
]
MPI = [
    mpi("pingpong", 2, ping(8, 100_000)),
    mpi("pingpong", 2, ping(2**20, 500)),
    mpi("alltoall", 4, ping(8, 5000)),
    mpi("alltoall", 4, ping(65536, 500)),
]
OTHERS = [
    perftest("ib_send_lat", ping(4096, 50_000), "tag_lat"),
    perftest("ib_send_lat", ping(8, 20_000), "tag_lat", Manner.ONE_CORE),
    reader(stream(65536, 30_000)),
    connections(),
]
SRD = [
    srd("ib_send_lat", ping(8, 200_000)),
    srd("ib_send_bw", stream(8, 2_000_000)),
    srd("ib_send_bw", stream(4096, 500_000)),
    srd("ib_read_bw", stream(65536, 40_000)),
]
RING_STREAMS = [through_rings(test, stream(65536, 20_000)) for test in ("ucp_put_bw", "ucp_get", "tag_bw")]
CHECKS = [cost_of("--strict")]
STREAMS = ["ib_write_bw", "ib_read_bw", "ib_send_bw"]
WIRE_STREAMS = [perftest(program, stream(65536, 21_000), "iperf3") for program in STREAMS]
WIRE_1500 = [*WIRE_STREAMS, bare_packets(1024)]
WIRE_9000 = [
    *WIRE_STREAMS,
    bare_packets(4096),
    perftest("ib_send_lat", ping(8, 20_000), "tag_lat"),
    event_loop("pinned"),
    event_loop("unpinned"),
    perftest("ib_write_bw", stream(8, 60_000), "ucp_put_bw"),
    perftest("ib_write_bw", stream(4096, 40_000), "ucp_put_bw"),
    crowd("incast", 64, "senders to one", "One sender"),
    crowd("qps", 2000, "busy QPs", "One QP"),
]
LOSSY_WIRE = [under_loss(program) for program in STREAMS[:2]]
TWO_USERS = [perftest(program, stream(65536, 21_000), "iperf3", Manner.TWO_USERS) for program in STREAMS]


@dataclass(frozen=True)
class Sample:
    ours: list[float]  # For each subject.
    theirs: float
    cache_line: list[float]  # Before, between and after the others.

    @property
    def ratio(self) -> float:
        return self.ours[0] / self.theirs

    @property
    def is_steady(self) -> bool:
        """A virtual machine's CPUs move between near and far cores. Figures from before and after do not compare."""
        return max(self.cache_line) < 1.5 * min(self.cache_line)

    def cache_line_text(self) -> str:
        shown = [min(self.cache_line)] + ([] if self.is_steady else [max(self.cache_line)])
        return " to ".join(f"{microseconds * 1000:.0f}" for microseconds in shown) + " ns"


def take_sample(comparison: Comparison, subjects: list[Subject]) -> Sample:
    """Theirs comes right after the first of ours, since those two make the ratio."""
    def cache_line() -> float:
        return tools.floor(subjects[0].programs, "pingpong", ping(8, 0))

    distances = [cache_line()]
    figures = []
    for measure, subject in ((comparison.ours, subjects[0]), (comparison.theirs, subjects[0]),
                             *((comparison.ours, other) for other in subjects[1:])):
        figures.append(measure(subject))
        distances.append(cache_line())
    return Sample(figures[:1] + figures[2:], figures[1], distances)


def side_by_side(comparisons: list[Comparison], subjects: list[Subject], rounds: int) -> Rows:
    samples = [[take_sample(comparison, subjects) for comparison in comparisons] for _ in range(rounds)]
    rows = [["", subjects[0].label, "Against", "Theirs", "Ratio", "Range",
             *(subject.label for subject in subjects[1:]), "Cache line"]]
    for comparison, measured in zip(comparisons, zip(*samples)):
        usable: list[Sample] = [sample for sample in measured if sample.is_steady] or list(measured)
        middle = median_by(attrgetter("ratio"), usable)
        ratios = [sample.ratio for sample in usable]
        rows.append([comparison.title, comparison.text(middle.ours[0]), comparison.against,
                     comparison.text(middle.theirs), f"{middle.ratio:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}",
                     *map(comparison.text, middle.ours[1:]), middle.cache_line_text()])
    return rows


def against_rxe(subjects: list[Subject], _rounds: int) -> Rows:
    """One round of the first subject, since emulation is slow."""
    loads = {"ib_write_lat": ping(8, 2000), "ib_write_bw": stream(65536, 1000)}
    with tools.readable_copy(subjects[0]) as shared:
        share = str(shared.build)
        script = []
        for program, load in loads.items():
            for run in list[str](), shared.run_threaded():
                end = shlex.join([*run, *tools.perftest_words(program, load)])
                script += [f"taskset -c 0 {end} >/dev/null &", "until ss -Hltn | grep -q :18515; do sleep 0.1; done",
                           f"taskset -c 1 {end} 127.0.0.1 >>{share}/figures", "wait"]
        guest = [str(tools.ROOT / "tests/interop/rxe-guest"), "--share", share]
        tools.output_of([*guest, "sh", "-ec", "\n".join(script)], seconds=300)
        figures = [tools.figure(line, 0) for line in Path(share, "figures").read_text(encoding="utf-8").splitlines()]
    rows = [["In one emulated guest", "Default", "Linux's rxe", "Ratio"]]
    for (program, load), rxe, ours in zip(loads.items(), figures[::2], figures[1::2], strict=True):
        rows.append([f"`{program}`, {size_text(load.size)}", figure_text(ours, load), figure_text(rxe, load),
                     f"{ours / rxe:.2f}"])
    return rows
