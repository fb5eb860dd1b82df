import os
import subprocess
import sys

import pytest

from autotune_model.files.atomic import replacing, write_file

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def run_child(folder, code):
    start = "import os, resource\nfrom autotune_model.files.atomic import *\n"
    command = [sys.executable, "-c", start + code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old content")
    return tmp_path / "file"


def test_a_full_disk_changes_nothing_and_names_the_file(path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    result = run_child(path.parent, limit + "write_file('file', bytes(200))")
    assert result.stderr.endswith("File too large: 'file'\n")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old content"


def test_the_mode_and_a_symlink_stay(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    write_file(link, b"new")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_backup_that_is_a_hard_link_keeps_its_content(path):
    os.link(path, backup := path.with_name("backup"))
    write_file(path, b"new")
    assert (path.read_bytes(), backup.read_bytes()) == (b"new", b"old content")


@pytest.fixture
def mounted(monkeypatch):
    """As a single file is in a container, where nothing can be renamed onto it."""
    monkeypatch.setattr("autotune_model.files.atomic._renamed", lambda draft, target: False)


@pytest.mark.parametrize("content", [b"much, much longer", b"short"])
def test_a_mounted_file_is_rewritten_in_place(path, mounted, content):
    inode = path.stat().st_ino
    write_file(path, content)
    assert (path.read_bytes(), path.stat().st_ino) == (content, inode)


@as_root
@pytest.mark.parametrize("folder_mode", [0o777, 0o755])
def test_the_owner_stays_whoever_writes(path, folder_mode):
    os.chown(path, 1234, 1234)
    write_file(path, b"by root")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 1234)
    path.parent.chmod(folder_mode)
    as_nobody = "os.chroot('.'); os.setuid(65534); write_file('file', b'by nobody')"
    assert "Permission denied" in run_child(path.parent, as_nobody).stderr
    path.chmod(0o666)
    run_child(path.parent, as_nobody)
    assert (path.read_bytes(), path.stat().st_uid) == (b"by nobody", 1234)


def test_a_killed_writers_draft_goes_with_the_next_write_and_a_live_ones_stays(path):
    run_child(path.parent, "with replacing('file') as file: os.kill(os.getpid(), 9)")
    assert len(list(path.parent.iterdir())) == 2
    assert path.read_bytes() == b"old content"
    with replacing(path) as file:
        write_file(path, b"sooner")
        file.write(b"later")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"later"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    assert run_child(tmp_path, "write_file('/dev/stdout', b'piped')").stdout == "piped"


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("content", [b"NEW", b"NEW AND MUCH LONGER"])
def test_a_file_that_is_rewritten_in_place_is_put_back(path, mounted, monkeypatch, fault, content):
    """On a copy-on-write disk, even the bytes that a file already has can find no room."""
    pwrite, faults = os.pwrite, [fault]

    def failing_part_way(descriptor, data, offset):
        if offset == 0 and faults:
            pwrite(descriptor, data[:2], offset)
            raise faults.pop()
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", failing_part_way)
    with pytest.raises(type(fault)):
        write_file(path, content)
    assert path.read_bytes() == b"old content"


@as_root
def test_a_size_limit_spares_a_file_in_a_folder_that_takes_no_draft(path):
    path.chmod(0o666)
    path.parent.chmod(0o755)
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4)); os.chroot('.'); os.setuid(65534)\n"
    assert "File too large" in run_child(path.parent, limit + "write_file('file', bytes(8))").stderr
    assert path.read_bytes() == b"old content"
