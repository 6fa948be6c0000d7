"""Starting, asking, timing out and stopping child processes."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantport import QuantportError
from quantport.engines import engine
from quantport.engines.process import Child, ChildFailure, Worker, run, shared_worker

SCRIPT = """
import os, signal, sys

def echo(value):
    print("chatter", value, flush=True)
    return value

def fail():
    os.write(2, b"a warning\\n")
    raise ValueError("bad input")

def die():
    os.write(1, b"last words\\n")
    os._exit(3)

def interrupt_parent():
    os.kill(os.getppid(), signal.SIGINT)
    signal.pause()

def modules():
    return list(sys.modules)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def test_a_program_runs_in_its_folder_with_no_input(tmp_path):
    (tmp_path / "note").write_text("out\n")
    command = ["sh", "-c", "cat - note; echo error >&2; exit 5"]
    done = run(command, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (5, b"out\n", b"error\n")
    assert run(command, tmp_path, merged=True).stdout == b"out\nerror\n"


def test_each_thread_gets_its_own_answer(script):
    worker, values = Worker(script), [bytes([n]) * 100_000 for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda value: worker.ask("echo", value), values)) == values


def test_a_worker_imports_nothing_heavy(script):
    assert not {"quantport", "numpy"} & set(Worker(script).ask("modules"))


def test_an_error_comes_with_the_log_of_its_own_call_and_spares_the_worker(script):
    worker = Worker(script)
    worker.ask("echo", "an earlier call")
    with pytest.raises(ChildFailure) as failure:
        worker.ask("fail")
    assert (failure.value.log, failure.value.status) == ("a warning\nbad input", None)
    assert worker.ask("echo", 1) == 1


def test_a_shared_worker_is_replaced_once_it_has_died(script):
    worker = shared_worker(script)
    assert shared_worker(script) is worker
    with pytest.raises(ChildFailure, match="last words\nthe runtime died with status 3"):
        worker.ask("die")
    with pytest.raises(ChildFailure, match="status 3"):
        worker.ask("echo", 1)
    assert shared_worker(script).ask("echo", 1) == 1


def test_a_script_that_cannot_start_says_why(script):
    script.write_text("import not_installed")
    with pytest.raises(ChildFailure, match="No module named 'not_installed'"):
        Worker(script).ask("echo", bytes(1 << 20))


def test_an_interrupt_stops_only_a_worker_that_owes_an_answer(script):
    worker = Worker(script)
    worker.ask("echo", 1)
    worker.process.send_signal(signal.SIGINT)
    assert worker.ask("echo", 2) == 2
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.ask("interrupt_parent")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not worker.is_usable


def test_a_forked_python_neither_uses_nor_stops_its_parents_child():
    code = (
        "import os, sys; from quantport.engines.process import Child\n"
        "child = Child(['cat'])\n"
        "if not os.fork(): sys.exit(child.is_usable)\n"
        "assert os.wait()[1] == 0\n"
        "child.send(b'still here'); print(child.receive(10))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert run([sys.executable, "-c", code], ".", env).stdout == b"b'still here'\n"


def test_a_silent_child_is_stopped_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(engine, "TIME_LIMIT", 0.01)
    child = Child(["cat"])
    with pytest.raises(QuantportError, match="finish"), engine.time_limit("f", child.process.kill):
        child.receive(1)
    assert not child.is_usable


def test_a_child_ends_with_its_object():
    process = Child(["cat"]).process
    gc.collect()
    assert process.returncode == -signal.SIGKILL
