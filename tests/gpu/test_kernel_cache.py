"""The compiled kernels that are kept on disk."""

from concurrent.futures import ThreadPoolExecutor

from convprim_gpu.runtime import kernel_cache, nvrtc


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    compiles = []
    compile_cubin = nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *arguments: compiles.append(1) or compile_cubin(*arguments))

    def load(folder):
        return kernel_cache.cubin('extern "C" __global__ void nothing() {}', (8, 0), folder)

    image = load(tmp_path)
    assert (load(tmp_path), len(compiles)) == (image, 1)
    (stored,) = tmp_path.iterdir()
    for damaged in (b"", stored.read_bytes()[:-1], b"x" + stored.read_bytes()[1:]):
        stored.write_bytes(damaged)
        assert load(tmp_path) == load(tmp_path) == image
    assert len(compiles) == 4
    assert load(stored / "under-a-file") == load(None) == image


def test_a_key_holds_the_included_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *arguments: (b"image", ""))
    file_text = kernel_cache.file_text

    def keys_after_editing(edited):
        monkeypatch.setattr(kernel_cache, "file_text", lambda name: file_text(name) + "//" * name.endswith(edited))
        kernel_cache.cubin('#include "convprim_gpu/filter/filter.cu"', (8, 0), tmp_path)
        return len(list(tmp_path.iterdir()))

    # common.cuh is included only by way of other headers.
    assert list(map(keys_after_editing, ["nothing", "sm90_pipeline.cuh", "filter.cu", "common.cuh"])) == [1, 1, 2, 3]


def test_many_writers_leave_one_whole_file(tmp_path):
    def load(_):
        return kernel_cache.cubin('extern "C" __global__ void nothing() {}', (8, 0), tmp_path)

    with ThreadPoolExecutor(6) as writers:
        (image,) = set(writers.map(load, range(24)))
    (stored,) = tmp_path.iterdir()
    assert stored.read_bytes().startswith(image)
