"""What engines make in /dev/shm goes with them, however they end, and what others make stays."""

import contextlib
import mmap
import os
import signal
import tempfile
import uuid
from pathlib import Path

import pytest
from serve.managed import descendants
from support import eventually

SHM = Path("/dev/shm")
pytestmark = pytest.mark.skipif(not SHM.is_dir(), reason="needs /dev/shm")

# It makes files as Python's multiprocessing, vLLM and OpenMP do, and maps two that are not its own.
ENGINE = """
import mmap, os
def use(name, flags=0):
    file = os.open("/dev/shm/" + name, os.O_RDWR | flags)
    os.ftruncate(file, 4096)
    return mmap.mmap(file, 0)
maps = [use(name, os.O_CREAT) for name in ("psm_TAG", "sem.TAG", "TAG-tp-0-cpushm_0")]
os.link("/dev/shm/sem.TAG", "/dev/shm/sem.mp-TAG")
os.unlink("/dev/shm/sem.TAG")
open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_TAG", "w").close()
maps += [use("psm_shared_TAG"), use("model_TAG")]
"""


class Files:
    """Runs an engine that makes files, while another program makes some too."""

    def __init__(self, manager, temporary, stack):
        self.tag, self.temporary = uuid.uuid4().hex, temporary
        stack.callback(lambda: [path.unlink() for path in self.present()])
        manager.serve({"a": {"args": ["--run", ENGINE.replace("TAG", self.tag)]}})
        with manager.holding("start"):
            starting = manager.begin_chat("a")
            self.engine = manager.wait_event("start")["pid"]
            for name in ("psm_shared", "psm_unused", "model", f"__KMP_REGISTERED_LIB_{os.getpid()}"):
                (SHM / f"{name}_{self.tag}").write_bytes(bytes(4096))
            shared = stack.enter_context((SHM / f"psm_shared_{self.tag}").open("r+b"))
            stack.enter_context(mmap.mmap(shared.fileno(), 0))
            self.others = self.present()
        with contextlib.closing(starting):
            assert starting.getresponse().status == 200
        assert len(self.present() - self.others) == 4

    def present(self):
        return set(SHM.glob(f"*{self.tag}*"))

    def are_cleared(self):
        return self.present() == self.others and not list(self.temporary.iterdir())


@pytest.fixture
def files(manager, monkeypatch):
    with contextlib.ExitStack() as stack:
        # The folder of a test has too long a path for a socket.
        temporary = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        monkeypatch.setenv("TMPDIR", temporary)
        stack.callback(manager.stop)
        yield Files(manager, Path(temporary), stack)


@pytest.mark.parametrize("ending", ["unload", "shutdown", "killed engine", "killed manager"])
def test_an_engines_files_go_with_it(manager, files, ending):
    if ending == "unload":
        manager.act("a", "unload")
    elif ending == "shutdown":
        manager.stop()
    elif ending == "killed engine":
        with manager.holding("start"):
            os.kill(files.engine, signal.SIGKILL)
            eventually(lambda: files.present() == files.others)
            manager.stop()
    else:
        manager.process.kill()
    eventually(files.are_cleared, 20)


def test_an_engine_that_dies_as_it_starts_leaves_no_note_of_openmps(manager):
    code = 'open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_0", "w"); os._exit(1)'
    manager.serve({"a": {"args": ["--run", code]}}).chat("a").error(503, "engine_failed")
    assert not (SHM / f"__KMP_REGISTERED_LIB_{manager.events('start')[0]['pid']}_0").exists()


def test_a_file_that_an_engine_makes_later_is_found_too(manager, files):
    (late := SHM / f"torch_{files.engine}_{files.tag}_0").touch()
    eventually(lambda: any(late.name in record.read_text() for record in files.temporary.glob("*/shared-memory")))
    manager.process.kill()
    eventually(files.are_cleared, 20)


def test_the_next_manager_clears_up_after_a_killed_container_but_not_after_a_living_manager(manager, files):
    (manager.folder / "second").mkdir()
    second = type(manager)(manager.folder / "second")
    second.serve({"b": {}}).stop()
    assert len(files.present() - files.others) == 4 and manager.chat("a").json["pid"] == files.engine

    manager.process.send_signal(signal.SIGSTOP)
    for pid in descendants(manager.process.pid):
        os.kill(pid, signal.SIGKILL)
    manager.process.kill()
    manager.process.wait()
    # Another program has since made a file with the name of one of them.
    (reused := SHM / f"psm_{files.tag}").unlink()
    reused.touch()
    files.others.add(reused)
    assert len(files.present() - files.others) == 3
    manager.start()
    assert files.are_cleared()
