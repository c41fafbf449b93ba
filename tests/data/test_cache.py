import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import (
    get_contents,
    get_notices,
    make_images,
    prepare_source,
    write_class_directories,
    write_npz,
)
from tuner.data import cache
from tuner.errors import InputError


@pytest.fixture
def image_directory(tmp_path):
    write_class_directories(tmp_path / "photos", *make_images())
    return tmp_path / "photos"


@pytest.fixture
def build_calls(monkeypatch):
    calls, build = [], cache._build_entry
    monkeypatch.setattr(cache, "_build_entry", lambda *args: calls.append(build(*args)))
    return calls


def test_load_image_cache_decodes_once_for_concurrent_callers(
    tmp_path, image_directory, build_calls
):
    with ThreadPoolExecutor(3) as pool:
        files = set(
            pool.map(
                lambda seed: prepare_source(tmp_path, image_directory, seed=seed).images_file,
                range(6),
            )
        )
    assert (len(files), len(build_calls)) == (1, 1)


def test_load_image_cache_detects_edit_with_same_size_and_mtime(tmp_path, image_directory):
    path = image_directory / "cat/000.png"
    Image.new("RGB", (8, 8), "red").save(path, "BMP")
    before, stat = prepare_source(tmp_path, image_directory), path.stat()
    Image.new("RGB", (8, 8), "blue").save(path, "BMP")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare_source(tmp_path, image_directory).load_images()[0, 0, 0].tolist() == [0, 0, 255]
    assert before.load_images()[0, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("pattern", ["images-*.npy", "index-*.npz"])
def test_load_image_cache_rebuilds_corrupt_entry_and_removes_stale_files(
    tmp_path, image_directory, pattern
):
    before = get_contents(prepare_source(tmp_path, image_directory))
    (index,) = (tmp_path / "cache").glob("index-*.npz")
    (stale_path := index.with_name(f".{index.stem}.npy.0.partial")).touch()
    (file,) = (tmp_path / "cache").glob(pattern)
    os.truncate(file, 200)
    assert get_contents(prepare_source(tmp_path, image_directory)) == before
    assert not stale_path.exists()


def test_load_image_cache_checks_disk_space_before_decoding(tmp_path, image_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2e6))
    with pytest.raises(InputError, match=r"need 90 MB .* 2 MB free; lower data\.image_size"):
        prepare_source(tmp_path, image_directory, image_size=1000)


@pytest.mark.parametrize(
    ("shape", "size", "cached"),
    [((20, 128, 3), None, (20, 128, 3)), ((20, 129), None, (64, 64, 1)), ((8, 8), 12, (12, 12, 1))],
)
def test_choose_cached_shape_keeps_small_uniform_size(tmp_path, shape, size, cached):
    source = write_npz(tmp_path / "a.npz", *make_images(12, shape))
    assert prepare_source(tmp_path, source, image_size=size).load_images().shape[1:] == cached


def test_load_image_cache_uses_shape_and_color_of_all_images(tmp_path):
    write_class_directories(tmp_path / "a", *make_images(70, (8, 8)))
    Image.new("RGB", (9, 30), "red").save(tmp_path / "a/owl/last.png")
    dataset = prepare_source(tmp_path, tmp_path / "a")
    assert dataset.load_images().shape == (71, 64, 64, 3)
    assert (dataset.load_images()[-1] == (255, 0, 0)).all()
    assert "resized to 64×64" in get_notices(dataset)


def test_load_image_cache_preserves_source_order(tmp_path):
    images, labels = make_images(500)
    assert np.array_equal(
        prepare_source(tmp_path, write_npz(tmp_path / "a.npz", images, labels)).load_images(),
        images,
    )


def test_load_image_cache_reports_all_unreadable_images(tmp_path, image_directory):
    (image_directory / "cat/empty.jpg").touch()
    (image_directory / "owl/page.png").write_text("<html>")
    with pytest.raises(InputError, match=r"(?s)cat/empty\.jpg cannot be read.*owl/page\.png"):
        prepare_source(tmp_path, image_directory)


def test_load_image_cache_reports_truncated_image_and_writes_no_entry(tmp_path, image_directory):
    os.truncate(image_directory / "dog/001.png", 100)
    with pytest.raises(InputError, match=r"dog/001\.png cannot be read as an image"):
        prepare_source(tmp_path, image_directory)
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} <= {".lock"}


@pytest.mark.parametrize("side", [9000, 10_000, 50_000])
def test_load_image_cache_rejects_oversized_image_from_header(
    tmp_path, image_directory, side, recwarn
):
    (image_directory / "cat/huge.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(InputError, match=r"huge\.pgm exceeds the limit of 80,000,000 pixels"):
        prepare_source(tmp_path, image_directory)
    assert not recwarn


@pytest.mark.parametrize("terminal", [True, False])
def test_map_chunks_shows_progress_only_on_terminal(
    tmp_path, image_directory, capsys, monkeypatch, terminal
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    prepare_source(tmp_path, image_directory)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Decoding images" in err if terminal else err == ""


BLOCKED_WRITER_SCRIPT = """
import sys
from pathlib import Path
from tuner.data.cache import fill_shared_arrays

def compute_array(index):
    print("making", flush=True)
    sys.stdin.read()

fill_shared_arrays([Path(sys.argv[1])], compute_array)
"""


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / "cache" / f"{index}.npy" for index in range(4)]


def read_values(paths):
    return [np.load(path).item() for path in paths]


def test_fill_shared_arrays_computes_only_missing_files(paths):
    cache.fill_shared_arrays(paths[1:3], lambda index: np.array(-1))
    cache.fill_shared_arrays(paths, np.array)
    assert read_values(paths) == [0, -1, -1, 3]


def test_fill_shared_arrays_releases_lock_after_error(paths):
    with pytest.raises(ZeroDivisionError):
        cache.fill_shared_arrays(paths, lambda index: np.array(1 // (1 - index)))
    assert [path.exists() for path in paths] == [True, False, False, False]
    cache.fill_shared_arrays(paths, np.array)
    assert read_values(paths) == [1, 1, 2, 3]


def test_fill_shared_arrays_divides_work_between_callers(paths):
    barrier, results = threading.Barrier(2, timeout=30), []

    def compute_array(index):
        barrier.wait()
        results.append(index)
        return np.array(index)

    def fill_and_read(_):
        cache.fill_shared_arrays(paths, compute_array)
        return read_values(paths)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fill_and_read, range(2))) == [[0, 1, 2, 3]] * 2
    assert sorted(results) == [0, 1, 2, 3]


def test_fill_shared_arrays_recovers_file_of_killed_process(paths):
    command, results = [sys.executable, "-c", BLOCKED_WRITER_SCRIPT, str(paths[0])], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"making\n"

        def compute_array(index):
            results.append(index)
            if index == 3:
                other.kill()
            return np.array(index)

        cache.fill_shared_arrays(paths, compute_array)
    assert results == [1, 2, 3, 0]
    assert read_values(paths) == [0, 1, 2, 3]
