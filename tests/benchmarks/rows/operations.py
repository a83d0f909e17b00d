"""Every operation through each of its interfaces: at three board sizes, with long texts and with chains."""

import time
from contextlib import ExitStack
from itertools import product

from tests.benchmarks import report
from tests.benchmarks.boards import LARGE, SMALL
from tests.benchmarks.operations import board_setups, cases, clients
from tests.benchmarks.timing import Stopwatch

ORDER = 22
PEERS = []

MEDIUM = 10_000
SIZES = (SMALL, MEDIUM, LARGE)
WORST_CASE_BOARDS = {"Long texts": board_setups.LongTextBoard, "Chains": board_setups.DependencyChainBoard}
CLIENT_CLASSES = {
    "Chat": clients.ChatClient,
    "CLI": clients.CliClient,
    "REST": clients.RestClient,
    "MCP": clients.McpClient,
}
ROUNDS = 3
# A case gets two more rounds if the first rounds take at most this long.
QUICK_SECONDS = 0.8
# Process startup has slow periods, so among about 90 medians of five samples, one shows growth by chance.
RETEST_GROWTH_RATIO = 1.15
RETEST_ROUNDS = 16
# The first round includes template compilation, so the faster round is reported.
WORST_CASE_ROUNDS = 2


def run_benchmark(context):
    stopwatch, ordered_cases = Stopwatch(), cases.list_cases()
    with ExitStack() as stack:
        boards = {
            size: stack.enter_context(board_setups.run_board(context, board_setups.BenchmarkBoard, size))
            for size in SIZES
        }
        time_cases(ordered_cases, boards, stopwatch, ROUNDS, extra_rounds=2)
    with ExitStack() as stack:
        boards = {
            name: stack.enter_context(board_setups.run_board(context, WORST_CASE_BOARDS[name], MEDIUM))
            for name in WORST_CASE_BOARDS
        }
        time_cases(ordered_cases, boards, stopwatch, WORST_CASE_ROUNDS)

    growth = {case: ratio for case in ordered_cases if (ratio := _compute_growth(stopwatch, case))}
    worst_case = max(growth, key=growth.get)
    label = f"{LARGE:,} tasks: the command that grows most, `{worst_case.label}`"
    large, small = _get_cli_medians_ms(stopwatch, worst_case)
    yield report.compare_slowdown(label, large, f"{SMALL} tasks", small, times=1.3)
    rows = [_format_row(stopwatch, case, growth.get(case)) for case in ordered_cases]
    yield report.Table("operations", ["Operation", *CLIENT_CLASSES, "Growth", *WORST_CASE_BOARDS], rows)


def time_cases(ordered_cases, boards, stopwatch, rounds, extra_rounds=0):
    """Time each case, alternating between `boards`. Reads run first, before writes grow the small board."""
    for case in sorted(ordered_cases, key=lambda case: case.operation.writes):
        operation, started_at = case.operation, time.monotonic()
        interfaces = [
            name
            for name, client_class in CLIENT_CLASSES.items()
            if operation.interfaces & client_class.INTERFACES
        ]
        for number in range(rounds + extra_rounds):
            if number == rounds and time.monotonic() - started_at > QUICK_SECONDS:
                break
            for interface, (name, board) in product(interfaces, boards.items()):
                if interface not in case.skips:
                    stopwatch.record_duration(
                        (case.label, name, interface), time_case(case, board, interface)
                    )
        if LARGE in boards and _compute_growth(stopwatch, case) > RETEST_GROWTH_RATIO:
            for _, (name, board) in product(range(RETEST_ROUNDS), boards.items()):
                stopwatch.record_duration((case.label, name, "CLI"), time_case(case, board, "CLI"))


def time_case(case, board, interface):
    try:
        with case.setup(board) as params:
            board.wait_for_empty_outbox()
            try:
                seconds = board.get_client(interface, case.operation)(case.operation, params)
                assert not case.expected_error, f"Expected an error containing {case.expected_error!r}."
            except clients.OperationError as operation_error:
                if not (case.expected_error and case.expected_error in str(operation_error)):
                    raise
                seconds = operation_error.seconds
            board.wait_for_empty_outbox()
    except Exception as error:
        error.add_note(f"Case: `{case.label}`, interface: {interface}, board: {type(board).__name__}.")
        raise
    return seconds


def _get_cli_medians_ms(stopwatch, case):
    return [stopwatch.get_median_ms((case.label, size, "CLI")) for size in (LARGE, SMALL)]


def _compute_growth(stopwatch, case):
    """Return the CLI time ratio of the large board to the small one, or 0 if `case` has no CLI time."""
    large, small = _get_cli_medians_ms(stopwatch, case)
    return large / small if small else 0


def _format_row(stopwatch, case, growth):
    def format_cell(summary, keys):
        times = [summary((case.label, *key)) for key in keys]
        if not any(times):
            return ""
        return " / ".join("–" if ms is None else f"{ms:.{int(ms < 9.95)}f}" for ms in times)

    return [
        f"`{case.label}`",
        *(format_cell(stopwatch.get_median_ms, product(SIZES, [interface])) for interface in CLIENT_CLASSES),
        "" if growth is None else f"{growth:.2f}×" if growth <= 1.3 else f"**{growth:.2f}×**",
        *(format_cell(stopwatch.get_min_ms, product([name], CLIENT_CLASSES)) for name in WORST_CASE_BOARDS),
    ]
