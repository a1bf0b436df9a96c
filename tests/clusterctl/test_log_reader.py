import json
import logging
import sys

from cluster.process.logs import REQUEST_LOGGER, LineFormatter
from clusterctl.commands.log_reader import LogReader


def write(folder, source, time_s, message, logger="engine", exc_info=None):
    record = logging.LogRecord(logger, logging.INFO, "", 0, message, (), exc_info)
    record.created = time_s
    with (folder / f"{source}.log").open("a", encoding="utf-8") as file:
        print(LineFormatter(source).format(record), file=file)


def read(reader):
    return [record.decode() for record in reader.new_records()]


def test_files_are_merged_by_time_and_a_request_is_picked_by_its_whole_id(tmp_path):
    write(tmp_path, "decode-0", 2, "resumed r-1")
    write(tmp_path, "decode-0", 4, "resumed r-12")
    write(tmp_path, "prefill-0", 1, "prefilled r-1")
    write(tmp_path, "router", 3, json.dumps({"id": "r-1", "label": 'é "x"'}), REQUEST_LOGGER)
    first, second, third = read(LogReader(tmp_path, request="r-1"))
    assert first == "1970-01-01T00:00:01.000Z prefill-0 INFO prefilled r-1\n"
    assert "resumed r-1\n" in second
    assert json.loads(third) == {"time": "1970-01-01T00:00:03.000Z", "source": "router", "id": "r-1", "label": 'é "x"'}
    assert read(LogReader(tmp_path, request='é "x"')) == [first, second, third]
    assert len(read(LogReader(tmp_path, source="decode-0"))) == 2


def test_a_request_is_found_by_the_id_of_its_response(tmp_path):
    write(tmp_path, "decode-0", 1, f"resumed {'ab' * 12}")
    assert len(read(LogReader(tmp_path, request=f"chatcmpl-{'ab' * 12}"))) == 1


def test_quoted_text_cannot_forge_a_line_or_steer_the_terminal(tmp_path):
    forged = "\n1970-01-01T00:00:09.000Z router INFO forged\x1b[2J"
    try:
        raise ValueError(forged)
    except ValueError:
        write(tmp_path, "decode-0", 1, "r-1" + forged, exc_info=sys.exc_info())
    (record,) = read(LogReader(tmp_path))
    assert "Traceback" in record and "\x1b" not in record


def test_following_gives_each_line_once_across_rotations_and_half_written_lines(tmp_path):
    reader, path, seen = LogReader(tmp_path), tmp_path / "router.log", []
    for turn in range(3):
        write(tmp_path, "router", turn, f"early {turn}")
        seen += read(reader)
        with path.open("a", buffering=1) as file:
            print(f"1970-01-01T00:00:0{turn}.500Z la", end="", file=file, flush=True)
            seen += read(reader)
            print(f"te {turn}", file=file)
        path.replace(tmp_path / "router.log.1")
    seen += read(reader)
    assert [line.split()[-2:] for line in seen] == [[when, str(n)] for n in range(3) for when in ("early", "late")]
