"""The shipped PTX and our declarations, against NVIDIA's real tools, headers and libraries. None needs a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def tools():
    return Path(subprocess.check_output(ROOT / "scripts/nvidia-tools", text=True).strip())


def test_the_committed_ptx_is_what_the_sources_compile_to():
    run(ROOT / "scripts/build-ptx", "--check")


def test_the_build_refuses_stale_ptx(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    run("rustc", "--edition=2024", ROOT / "build.rs", "-o", tmp_path / "build")
    assert "cargo::error" not in run(tmp_path / "build", cwd=tmp_path)
    with open(tmp_path / "kernels/warp.cuh", "a") as source:
        source.write("\n")
    assert "cargo::error=kernels/lz.ptx is stale" in run(tmp_path / "build", cwd=tmp_path)


@pytest.mark.parametrize("target", [70, 80, 90, 100, 120])
def test_ptxas_assembles_every_kernel_without_spills(target, tools):
    ptxas = [tools / "cuda/nvidia/cuda_nvcc/bin/ptxas", "-v", f"-arch=sm_{target}", "-o", os.devnull]
    report = "".join(run(*ptxas, ptx) for ptx in (ROOT / "kernels").glob("*.ptx"))
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    kernels = sum(ptx.read_text().count(".entry ") for ptx in (ROOT / "kernels").glob("*.ptx"))
    assert frames == [("0", "0", "0")] * kernels != []


def compile_against(tools, source):
    includes = [f"-I{tools}/cuda/nvidia/{package}/include" for package in ("cuda_runtime", "cufile")]
    run("c++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-", input=source)


def test_each_driver_function_is_the_version_that_the_header_means(tools):
    names = re.findall(r"^    (cu\w+)\(", (ROOT / "src/cuda/driver.rs").read_text(), re.MULTILINE)
    assert len(names) > 30
    checks = [f"static_assert(&{name.removesuffix('_v2')} == &{name});" for name in names]
    checks += [f'static_assert(std::string_view(NAME({name.removesuffix("_v2")})) == "{name}");' for name in names]
    checks += ["static_assert(std::is_same_v<decltype(cuCtxRecordEvent), CUresult(CUcontext, CUevent)>);"]
    macros = "#define TEXT(name) #name\n#define NAME(name) TEXT(name)\n"
    compile_against(tools, "#include <cuda.h>\n#include <string_view>\n" + macros + "\n".join(checks))


def test_the_cufile_declarations_are_those_of_its_header_and_library(tools):
    ours = (ROOT / "src/cuda/cufile.rs").read_text()
    constants = re.findall(r"^const (\w+): c_int = (\d+);", ours, re.MULTILINE)
    assert len(constants) >= 4
    checks = [f"{'CUFILE' if name.startswith('PARAM') else 'CU_FILE'}_{name} == {value}" for name, value in constants]
    checks += ["sizeof(CUfileError_t) == 8", "offsetof(CUfileError_t, err) == 0", "sizeof(CUfileDescr_t) == 24"]
    checks += ["offsetof(CUfileDescr_t, handle) == 8", "offsetof(CUfileDescr_t, fs_ops) == 16", "sizeof(off_t) == 8"]
    properties = {
        "nvfs.major_version": 0,
        "nvfs.minor_version": 4,
        "nvfs.poll_thresh_size": 8,
        "nvfs.dcontrolflags": 28,
        "max_device_cache_size": 36,
        "per_buffer_cache_size": 40,
        "max_device_pinned_mem_size": 44,
    }
    checks += [f"offsetof(CUfileDrvProps_t, {field}) == {offset}" for field, offset in properties.items()]
    bits = dict(re.findall(r"^const CONTROL_(\w+): u32 = 1 << (\d+);", ours, re.MULTILINE))
    checks += ["sizeof(CUfileDrvProps_t) == 56", f"CU_FILE_USE_POLL_MODE == {bits['POLL_MODE']}"]
    checks += [f"CU_FILE_ALLOW_COMPAT_MODE == {bits['ALLOW_COMPAT_MODE']}"]
    signatures = {
        "cuFileDriverOpen": "CUfileError_t()",
        "cuFileHandleRegister": "CUfileError_t(void**, CUfileDescr_t*)",
        "cuFileHandleDeregister": "void(void*)",
        "cuFileBufRegister": "CUfileError_t(const void*, size_t, int)",
        "cuFileBufDeregister": "CUfileError_t(const void*)",
        "cuFileRead": "ssize_t(void*, void*, size_t, off_t, off_t)",
        "cuFileWrite": "ssize_t(void*, const void*, size_t, off_t, off_t)",
        "cuFileDriverGetProperties": "CUfileError_t(CUfileDrvProps_t*)",
        "cuFileGetVersion": "CUfileError_t(int*)",
        "cuFileGetParameterBool": "CUfileError_t(CUFileBoolConfigParameter_t, bool*)",
        "cuFileSetParameterBool": "CUfileError_t(CUFileBoolConfigParameter_t, bool)",
        "cuFileSetParameterString": "CUfileError_t(CUFileStringConfigParameter_t, const char*)",
    }
    assert set(re.findall(r'function\(library, "(\w+)"\)', ours)) == signatures.keys()
    checks += [f"(std::is_same_v<decltype({name}), {signature}>)" for name, signature in signatures.items()]
    headers = "#include <cufile.h>\n#include <cstddef>\n#include <type_traits>\n"
    compile_against(tools, headers + "".join(f"static_assert({check});\n" for check in checks))
    exported = run("nm", "-D", "--defined-only", tools / "cuda/nvidia/cufile/lib/libcufile.so.0").split()
    assert signatures.keys() <= set(exported)


@pytest.mark.parametrize("major", [5, 6])
def test_the_real_nvcomp_is_found_where_its_wheel_puts_it(major, tools):
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    environment.update(PYTHONPATH=f"{ROOT}/python:{tools}/nvcomp{major}", CUDA_VISIBLE_DEVICES="")
    report = json.loads(run(sys.executable, "-m", "zarrdirect", "doctor", "--json", env=environment))
    (found,) = (check["detail"] for check in report["checks"] if check["name"] == "nvCOMP")
    assert found.startswith(f"{major}.") and found.endswith(
        f"nvcomp{major}/nvidia/libnvcomp/lib64/libnvcomp.so.{major}"
    )
