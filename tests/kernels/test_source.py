import pytest

from pyruntime.errors import InvalidArgument
from pyruntime.kernels.source import CUDA_SRC, expand_source, read_source


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder / next(iter(files))


def code_lines(source):
    return [line for line in source.splitlines() if line and not line.startswith("#line")]


def test_includes_are_found_beside_the_file_before_the_folders(tmp_path):
    main = write(
        tmp_path,
        {
            "src/main.cu": '#include "a.cuh"\n  #  include "deep/b.cuh"\nint main_;',
            "src/a.cuh": "int near;",
            "lib/a.cuh": "int far;",
            "lib/deep/b.cuh": '#include "c.cuh"',
            "lib/deep/c.cuh": "int nested;",
        },
    )
    source = read_source(main, [tmp_path / "lib"])
    assert code_lines(source) == ["int near;", "int nested;", "int main_;"]


def test_other_includes_are_left_to_the_compiler():
    text = '#include <cuda_fp16.h>\n#include "cuda_bf16.h"\n// #include "common.cuh"'
    assert code_lines(expand_source(text, [CUDA_SRC])) == text.splitlines()


def test_line_numbers_resume_after_an_include(tmp_path):
    main = write(tmp_path, {"main.cu": 'int a;\n#include "b.cuh"\nint c;', "b.cuh": "int b;"})
    source = read_source(main)
    assert '#line 1 "b.cuh"\nint b;' in source
    assert '#line 3 "main.cu"\nint c;' in source


def test_headers_that_include_each_other_end(tmp_path):
    main = write(
        tmp_path, {"a.cuh": '#include "b.cuh"\nint a;', "b.cuh": '#include "a.cuh"\nint b;'}
    )
    assert code_lines(read_source(main)) == ["int b;", "int a;"]


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    files = {"main.cu": '#include "b.cuh"\nint a; // é\n', "b.cuh": "int b;\n"}
    saved = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    clean = read_source(write(tmp_path / "clean", files))
    assert read_source(write(tmp_path / "my files", saved)) == clean


def test_an_edited_header_changes_the_text(tmp_path):
    main = write(tmp_path, {"main.cu": '#include "b.cuh"', "b.cuh": "int b;"})
    before = read_source(main)
    write(tmp_path, {"b.cuh": "long b;"})
    assert read_source(main) != before


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidArgument, match="absent.cu"):
        read_source(tmp_path / "absent.cu")
