import tempfile
import tracemalloc
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from crewboard.scheduler.jobs.log_segments import SegmentedLog
from crewboard.scheduler.jobs.shim.log_writer import LogWriter


def write_log(path_prefix, chunks, limit):
    log = LogWriter(str(path_prefix), limit)
    for chunk in chunks:
        log.write(chunk)
    log.close()
    return SegmentedLog.from_path_prefix(path_prefix)


@given(st.lists(st.text("ab\né😀", max_size=300), max_size=12), st.integers(0, 30), st.booleans())
def test_tail_returns_last_lines_across_segments(chunks, line_count, with_timestamps):
    full_text = "".join(chunks)
    with tempfile.TemporaryDirectory() as directory:
        segments = write_log(
            Path(directory) / "1", map(str.encode, chunks), len(full_text.encode()) * 5 // 4 + 800
        )
        tail = "".join(
            chunk.text
            for chunk in segments.read_chunks(
                segments.find_tail_offset(line_count), with_timestamps=with_timestamps
            )
        )
    assert tail == "".join(full_text.splitlines(keepends=True)[-line_count:] if line_count else [])


def test_tail_of_huge_line_uses_constant_memory(tmp_path):
    segments = write_log(tmp_path / "1", [b"x" * (1 << 20)] * 40, 100 << 20)
    tracemalloc.start()
    length = sum(len(chunk.text) for chunk in segments.read_chunks(segments.find_tail_offset(3)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 40 << 20
    assert peak < 1 << 20


def test_failed_write_is_recorded_as_gap(tmp_path):
    log = LogWriter(str(tmp_path / "later" / "1"), 1 << 20)
    log.write(b"lost\n")
    (tmp_path / "later").mkdir()
    log.write(b"kept\n")
    log.close()
    contents = [
        chunk.gap_description or chunk.text
        for chunk in SegmentedLog.from_path_prefix(tmp_path / "later" / "1").read_chunks(0)
    ]
    assert contents == ["5 bytes", "kept\n"]
