"""What makes a build run the compiler again, and what does not."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ext_tensor as et
import pytest
from ext_tensor._build import gpus
from support.builds import answer_of, built_answer, needs_nvcc, spy_on, write, write_answer
from support.processes import run_python

BUILD = """
import sys, ext_tensor as et, numpy as np
library = et.build(sys.argv[1], cuda=False)
print(np.from_dlpack(library.answer()), library.path)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_TENSOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cc(tmp_path, monkeypatch):
    return spy_on(monkeypatch, tmp_path, "CC")


@pytest.fixture
def source(tmp_path):
    return write_answer(tmp_path / "op.c", 1)


def start_build(source, **options):
    command = [sys.executable, "-c", BUILD, source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def printed_by(process):
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return printed.strip().split(" ", 1)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_hit_compiles_nothing(source, cc):
    first = et.build(source, cuda=False)
    assert len(cc.take_commands()) == 1
    assert et.build(source, cuda=False) is first
    assert printed_by(start_build(source)) == ["1", first.path]
    assert not cc.take_commands()


def test_touching_a_file_is_still_a_hit(tmp_path, cc):
    files = [write_answer(tmp_path / "op.c", "N", '#include "n.h"')]
    files.append(write(tmp_path / "n.h", "#define N 1"))
    et.build(files[0])
    cc.take_commands()
    for file in files:
        os.utime(file, (0, 0))
    et.build(files[0])
    assert not cc.take_commands()


@pytest.mark.parametrize("edited", ["op.c", "near.h", "nested/deep.h", "far/far.h", "forced.h"])
def test_an_edit_to_any_file_that_was_read_is_built(edited, tmp_path):
    includes = '#include "near.h"\n#include <far.h>'
    source = write_answer(tmp_path / "op.c", "100 + NEAR + DEEP + FAR + FORCED", includes)
    write(tmp_path / "near.h", '#include "nested/deep.h"\n#define NEAR 100')
    for header in ("nested/deep.h", "far/far.h", "forced.h"):
        write(tmp_path / header, f"#define {Path(header).stem.upper()} 100")
    flags = ["-I", tmp_path / "far", "-include", tmp_path / "forced.h"]
    assert built_answer(source, flags=flags) == 500
    write(tmp_path / edited, (tmp_path / edited).read_text().replace("100", "1000"))
    assert built_answer(source, flags=flags) == 1400


def test_an_edit_that_keeps_the_size_and_the_time_is_built(source):
    before = source.stat()
    assert built_answer(source) == 1
    write_answer(source, 2)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (source.stat().st_size, source.stat().st_mtime) == (before.st_size, before.st_mtime)
    assert built_answer(source) == 2


def test_a_new_header_that_hides_the_old_is_read(tmp_path):
    source = write_answer(tmp_path / "op.c", "N", '#include "n.h"')
    for header, n in ("far/n.h", 1), ("n.h", 2):
        write(tmp_path / header, f"#define N {n}")
        assert built_answer(source, flags=["-I", tmp_path / "far"]) == n


def test_a_header_that_was_only_asked_about_is_missed_no_more(tmp_path):
    source = write_answer(
        tmp_path / "op.c", "N", '#if __has_include("n.h")\n#define N 2\n#else\n#define N 1\n#endif'
    )
    assert built_answer(source) == 1
    write(tmp_path / "n.h", "")
    assert built_answer(source) == 2


def test_a_file_of_flags_is_read_anew(tmp_path):
    source = write_answer(tmp_path / "op.c", "N")
    for n in 1, 2:
        assert built_answer(source, flags=[f"@{write(tmp_path / 'flags', f'-DN={n}')}"]) == n


def test_a_link_to_system_headers_may_be_pointed_elsewhere(tmp_path):
    source, link = write_answer(tmp_path / "op.c", "N", "#include <n.h>"), tmp_path / "current"
    for n in 1, 2:
        link.unlink(missing_ok=True)
        link.symlink_to(write(tmp_path / str(n) / "n.h", f"#define N {n}").parent)
        assert built_answer(source, flags=["-isystem", link]) == n


def test_a_relative_cpath_follows_the_working_directory(tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "N", "#include <n.h>")
    monkeypatch.setenv("CPATH", "include")
    for n in 1, 2:
        monkeypatch.chdir(write(tmp_path / str(n) / "include/n.h", f"#define N {n}").parents[1])
        assert built_answer(source) == n


def test_two_dots_after_a_link_mean_what_they_do_to_the_system(tmp_path):
    write_answer(tmp_path / "op.c", 1)
    write_answer(tmp_path / "far/op.c", 2)
    (tmp_path / "far/inner").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "far/inner")
    assert built_answer(f"{tmp_path}/link/../op.c") == 2


def test_a_file_that_the_assembler_reads_is_read_anew(tmp_path):
    data = tmp_path / "data"
    embed = f'__asm__(".section .rodata; data: .incbin \\"{data}\\"; .previous");'
    hidden = 'extern const char data[] __attribute__((visibility("hidden")));'
    source = write_answer(tmp_path / "op.c", "data[0] - '0'", embed + hidden)
    for n in 1, 2:
        write(data, str(n))
        assert built_answer(source) == n


def test_a_new_compiler_behind_an_old_wrapper_builds_anew(tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "VERSION")
    wrapper = write(tmp_path / "wrapper", f'#!/bin/sh\nexec {tmp_path / "real"} "$@"')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    for version in 9, 10:
        write(tmp_path / "real", f'#!/bin/sh\nexec cc -DVERSION={version} "$@"').chmod(0o755)
        assert built_answer(source) == version


def test_a_deleted_header_is_missed(tmp_path):
    header = write(tmp_path / "gone.h", "")
    source = write_answer(tmp_path / "op.c", 1, '#include "gone.h"')
    et.build(source)
    header.unlink()
    with pytest.raises(RuntimeError, match=r"gone\.h"):
        et.build(source)


@pytest.mark.parametrize("flags", [["-L", ".", "-lpart"], ["libpart.a"], ["part.o"]], ids=" ".join)
def test_a_changed_archive_or_object_is_linked_anew(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_answer(tmp_path / "op.c", "part()", "int part(void);")
    for value in (1, 2):
        write(tmp_path / "part.c", f"int part(void) {{ return {value}; }}")
        subprocess.run(["cc", "-fPIC", "-c", "part.c"], check=True)
        subprocess.run(["ar", "rcs", "libpart.a", "part.o"], check=True)
        assert built_answer(source, flags=flags) == value


def test_each_set_of_flags_has_its_own_entry(tmp_path, cc):
    source = write_answer(tmp_path / "op.c", "N")
    assert [built_answer(source, flags=[f"-DN={n}"]) for n in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert len(cc.take_commands()) == 2


def test_a_relative_flag_follows_the_working_directory(tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "N", "#include <n.h>")
    for n in (1, 2):
        monkeypatch.chdir(write(tmp_path / str(n) / "n.h", f"#define N {n}").parent)
        assert built_answer(source, flags=["-I."]) == n


def test_the_compilers_variables_are_part_of_the_key(tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "M + N", "#include <n.h>")
    for m, n in [(10, 1), (20, 1), (20, 2)]:
        monkeypatch.setenv("CC", f"cc -DM={m}")
        monkeypatch.setenv("CPATH", str(write(tmp_path / str(n) / "n.h", f"#define N {n}").parent))
        assert built_answer(source) == m + n


@pytest.mark.parametrize("launcher", ["", "env"])
def test_an_upgraded_compiler_builds_anew(launcher, tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "VERSION")
    monkeypatch.setenv("CC", f"{launcher} {tmp_path / 'cc'}")
    for version in (9, 10):
        write(tmp_path / "cc", f'#!/bin/sh\nexec cc -DVERSION={version} "$@"').chmod(0o755)
        assert built_answer(source) == version


@needs_nvcc
def test_a_cu_file_is_keyed_by_its_headers_and_the_architecture(tmp_path, monkeypatch):
    nvcc = spy_on(monkeypatch, tmp_path, "CUDACXX")
    includes = '#include "host.h"\n#ifdef __CUDA_ARCH__\n#include "device.h"\n#endif'
    source = write_answer(tmp_path / "op.cu", "N", includes)
    write(tmp_path / "host.h", "#define N 1")
    write(tmp_path / "device.h", "")
    monkeypatch.setenv("CUDAARCHS", "80-real")
    assert built_answer(source) == 1
    assert "code=sm_80" in nvcc.take_commands()[0]
    assert built_answer(source) == 1
    assert not nvcc.take_commands()

    write(tmp_path / "device.h", "#error for the device")
    with pytest.raises(RuntimeError, match="for the device"):
        et.build(source)
    write(tmp_path / "device.h", "")
    write(tmp_path / "host.h", "#define N 2")
    assert built_answer(source) == 2

    nvcc.take_commands()
    monkeypatch.setenv("CUDAARCHS", "90-virtual")
    et.build(source)
    assert "code=compute_90" in nvcc.take_commands()[0]


def test_eight_processes_at_once_compile_once(source, tmp_path, monkeypatch):
    # The first compiler is held up until every process is about to build.
    crowd = tmp_path / "crowd"
    crowd.mkdir()
    wait = f"for _ in $(seq 1000); do [ $(ls '{crowd}' | wc -l) = 8 ] && break; sleep 0.1; done"
    cc = spy_on(monkeypatch, tmp_path, "CC", after=wait)
    arrive = "import sys, ext_tensor, numpy; open(sys.argv[2], 'w').close()"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", arrive + BUILD, source, crowd / str(number)],
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(8)
    ]
    results = [printed_by(process) for process in processes]
    assert results == [["1", results[0][1]]] * 8
    assert len(cc.take_commands()) == 1


def test_eight_threads_at_once_compile_once(source, cc):
    with ThreadPoolExecutor(8) as pool:
        libraries = list(pool.map(et.build, [source] * 8))
    assert [answer_of(library) for library in libraries] == [1] * 8
    assert len(cc.take_commands()) == 1


def test_a_killed_builder_holds_up_nobody_though_its_compiler_lives(source, tmp_path, monkeypatch):
    held = tmp_path / "held"
    spy_on(monkeypatch, tmp_path, "CC", after=f"[ -z $HOLD ] || {{ touch '{held}'; sleep 600; }}")
    environment = os.environ | {"HOLD": "1", "TMPDIR": str(tmp_path)}
    with start_build(source, env=environment, start_new_session=True) as builder:
        try:
            wait_for(held)
            builder.kill()
            assert printed_by(start_build(source))[0] == "1"
        finally:
            os.killpg(builder.pid, signal.SIGKILL)


def test_a_child_forked_during_a_build_holds_up_nobody(source, tmp_path, monkeypatch):
    held, free = tmp_path / "held", tmp_path / "free"
    wait = f"touch '{held}'; while [ ! -e '{free}' ]; do sleep 0.02; done"
    spy_on(monkeypatch, tmp_path, "CC", after=wait)
    code = f"""
import fcntl, os, pathlib, threading, time, ext_tensor as et
builder = threading.Thread(target=et.build, args=[{str(source)!r}], kwargs={{"cuda": False}})
builder.start()
while not os.path.exists({str(held)!r}):
    time.sleep(0.01)
parent_lives, lifeline = os.pipe()
if not os.fork():
    os.close(lifeline)
    os.read(parent_lives, 1)
    os._exit(0)
open({str(free)!r}, "w").close()
builder.join()
(lock,) = pathlib.Path(os.environ["EXT_TENSOR_CACHE"]).glob("*/lock")
fcntl.flock(open(lock), fcntl.LOCK_EX | fcntl.LOCK_NB)
print("free")
"""
    assert run_python(code) == "free"


@pytest.mark.parametrize("damage", ["cut", "zeroed", "deleted"])
def test_a_damaged_library_is_replaced(damage, source):
    library = Path(printed_by(start_build(source))[1])
    whole = library.read_bytes()
    library.write_bytes(whole[:5000].ljust(len(whole) if damage == "zeroed" else 0, b"\0"))
    if damage == "deleted":
        library.unlink()
    assert printed_by(start_build(source))[0] == "1"
    assert library.read_bytes() == whole


def test_the_cache_may_be_deleted_while_a_library_is_loaded(source, cache):
    old = et.build(source)
    shutil.rmtree(cache)
    new = et.build(source)
    assert answer_of(old) == answer_of(new) == 1
    assert Path(new.path).exists()


def test_the_cache_may_be_deleted_during_a_build(source, cache, tmp_path, monkeypatch):
    spy_on(monkeypatch, tmp_path, "CC", after=f"rm -rf '{cache}'")
    assert built_answer(source) == 1


@pytest.mark.parametrize("edited", ["op.c", "n.h"])
def test_an_edit_during_a_build_is_in_the_next_one(edited, tmp_path, monkeypatch):
    source = write_answer(tmp_path / "op.c", "100 + N", '#include "n.h"')
    write(tmp_path / "n.h", "#define N 100")
    edit = f"sleep 0.05; sed -i s/100/200/ '{tmp_path / edited}'"  # past a tick of the files' clock
    spy_on(monkeypatch, tmp_path, "CC", after=edit)
    assert built_answer(source, cuda=False) == 200
    assert built_answer(source, cuda=False) == 300


def test_a_failed_build_leaves_the_last_good_one(source, cc):
    good = et.build(source)
    write_answer(source, "oops")
    with pytest.raises(RuntimeError, match="oops"):
        et.build(source)
    write_answer(source, 1)
    cc.take_commands()
    assert et.build(source) is good
    assert not cc.take_commands()


def test_the_cache_is_by_default_in_the_users_cache_folder(source, tmp_path):
    code = f"import ext_tensor as et; print(et.build({str(source)!r}).path)"
    unset = {"EXT_TENSOR_CACHE": "", "HOME": str(tmp_path)}
    assert run_python(code, **unset, XDG_CACHE_HOME="").startswith(f"{tmp_path}/.cache/ext_tensor/")
    shared = tmp_path / "shared"
    assert run_python(code, **unset, XDG_CACHE_HOME=str(shared)).startswith(f"{shared}/ext_tensor/")


@pytest.mark.gpu
def test_a_child_forked_after_a_build_can_use_the_gpu(source):
    code = f"""
import os, ext_tensor as et
et.build({str(source)!r})
if not os.fork():
    et.empty((1,), place="cuda")
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python(code) == "0"


def test_the_gpus_are_asked_for_again_only_when_they_may_have_changed(tmp_path, monkeypatch):
    answers = [[], [80], [86], [90], [100]]
    monkeypatch.setattr(gpus, "_ask_cuda", lambda: answers.pop(0))
    monkeypatch.setattr(gpus, "_DEVICES", tmp_path)
    monkeypatch.setenv("EXT_TENSOR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "nvidia0").touch()
    assert [gpus.architectures() for _ in range(3)] == [[], [80], [80]]
    (tmp_path / "nvidia1").touch()
    assert [gpus.architectures() for _ in range(2)] == [[86], [86]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert gpus.architectures() == [90]
    (tmp_path / "cache" / "gpus.json").write_text('{"cut')
    assert gpus.architectures() == [100]
