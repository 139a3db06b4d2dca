"""A large batch of small files goes to forked workers, with the same results as in one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from snn_torch import segment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")

FILE_COUNT = 40
COMMAND = ("cluster", "in", "model=m.pt", "output=out")


@pytest.fixture(autouse=True)
def batch_files(run_command, photo, threads):
    Path("in").mkdir()
    for index in range(FILE_COUNT):
        Image.fromarray(photo[4 * index :][:40, :60]).save(f"in/{index:02}.png")
    segment(photo, 3, random_state=0).model.save("m.pt")
    threads(2)


@pytest.fixture
def child_pids(monkeypatch):
    """The ids of the processes that this one forks."""
    pids, fork = [], os.fork

    def record_fork():
        pids.append(fork())
        return pids[-1]

    monkeypatch.setattr(os, "fork", record_fork)
    return pids


def link_copies(count):
    for index in range(count):
        os.link("in/00.png", f"in/copy{index}.png")


def collect_results(result):
    report = json.loads(Path("out/report.json").read_text())
    labels = {path.name: path.read_bytes() for path in Path("out").glob("*.png")}
    # Only the names of the scores, whose rounding depends on the thread count.
    entries = [entry | {"scores": list(entry.get("scores", ()))} for entry in report["files"]]
    return result.stdout, result.errors, result.has_failed, labels, entries


# With 210 copies, a worker takes 15 files at a time instead of 4.
@pytest.mark.parametrize(("option", "copy_count"), [("model=m.pt", 0), ("model=m.pt", 210), ("clusters=2", 0)])
def test_workers_give_the_same_results_as_one_process(run_command, threads, child_pids, option, copy_count):
    link_copies(copy_count)
    Path("in/20.png").write_bytes(b"damaged")
    command, readable_count = ("cluster", "in", option, "output=out"), FILE_COUNT + copy_count - 1
    threads(1)
    expected = collect_results(run_command(*command))
    assert not child_pids
    shutil.rmtree("out")

    threads(2)
    result = run_command(*command)
    assert len(child_pids) == 2
    assert collect_results(result) == expected
    assert result.has_failed
    assert len(list(Path("out").glob("*.png"))) == readable_count
    assert Path("out/report.html").read_text().count("<img") == 3 * 6
    assert f"{readable_count} inputs already done" in run_command(*command).stdout


def test_a_worker_buffers_several_small_images_but_only_one_large_image(run_command, monkeypatch):
    for index in (10, 11, 12):  # a worker takes files 1 to 4, 5 to 8, 9 to 12, and so on
        Image.new("RGB", (3000, 3000)).save(f"in/{index}.png")
    open_image = Image.open

    def record_outputs(file, **options):
        """In a file, because this runs in the workers."""
        stems = [path.name.partition(".")[0] for path in Path("out").glob("*.labels.png")]
        Path(f"{Path(file.name).stem}.json").write_text(json.dumps(stems))
        return open_image(file, **options)

    def get_outputs_before_decoding(stem):
        return json.loads(Path(f"{stem}.json").read_text())

    monkeypatch.setattr(Image, "open", record_outputs)
    assert not run_command(*COMMAND).has_failed
    assert "01" not in get_outputs_before_decoding("04")
    assert "10" in get_outputs_before_decoding("11")
    assert "11" in get_outputs_before_decoding("12")


def test_threads_label_the_batch_if_fork_fails(run_command, monkeypatch):
    def raise_process_limit():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", raise_process_limit)
    assert not run_command(*COMMAND).has_failed
    assert len(list(Path("out").glob("*.png"))) == FILE_COUNT


def test_a_first_image_of_over_16_million_pixels_starts_no_workers(run_command, child_pids):
    Image.new("RGB", (4097, 4096)).save("in/00.png")
    assert not run_command(*COMMAND).has_failed
    assert not child_pids


def test_a_killed_worker_gives_one_error_and_the_batch_resumes(run_command, monkeypatch):
    parent_pid, open_image = os.getpid(), Image.open

    def kill_worker(file, **options):
        if os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return open_image(file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", kill_worker)
        assert "a worker process was killed" in run_command(*COMMAND).errors[-1]
    assert run_command(*COMMAND).stdout.count(" -> ") == FILE_COUNT - 1


@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_workers_exit_with_a_stopped_command(send_signal, signal_number):
    link_copies(3000)
    command = [sys.executable, Path(__file__).parents[2] / "cluster.py", *COMMAND[1:]]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores SIGINT
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, **options) as process:
        while process.poll() is None and not Path("out/30.labels.png").exists():
            time.sleep(0.01)
        send_signal(process.pid, signal_number)
        errors = process.communicate(timeout=30)[1]  # returns only when the workers have closed the pipe too
    assert process.returncode in (130, -signal.SIGKILL)
    assert b"Traceback" not in errors
    assert len(list(Path("out").glob("*.png"))) < 3000
