"""What a user installs: the wheel, the sources by a git URL, and the CMake package.

Each build has the flags of `make build`, and its folder at the same depth below the sources. So the
compiler's cache serves them all.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from pages import block

import shardkeep as sk

pytestmark = pytest.mark.heavy

TOOLS = Path(sys.executable).parent
SYSTEM_LIBRARIES = re.compile(r"(libc|libm|libgcc_s|libstdc\+\+|ld-linux.*|linux-vdso)\.so\.\d")
BUILT_IN = {"cli11", "fmt", "libdeflate", "nlohmann_json", "re2", "xxhash"}

NO_FRAMEWORK = """
import glob, importlib.util, numpy as np, shardkeep as sk
assert not importlib.util.find_spec("torch")
with sk.Checkpointer("plain", shared_memory=".") as ckpt:
    ckpt.save(1, {"w": np.arange(3)}).wait()
    assert glob.glob("shardkeep-*/socket"), "there is no agent"
print(sk.open("plain")["w"][:], sk.__file__)
"""

TRAIN = """
import sys, shardkeep as sk
assert "torch" not in sys.modules and sk.__file__.startswith(sys.prefix)
import torch
for run, steps in (("resumed", 2), ("resumed", 4), ("unbroken", 4)):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": sk.RNG()}
    with sk.Checkpointer(run) as ckpt:
        done = ckpt.restore(state) or 0
        print(done)
        for step in range(done + 1, steps + 1):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step()
            ckpt.save(step, state)
"""

# With a stand-in for MPI on one rank.
AROUND_THE_BLOCKS = """
#include <shardkeep/checkpointer.h>
#include <shardkeep/checkpoint.h>
#include <iostream>
enum MPI_Comm { MPI_COMM_WORLD, MPI_IN_PLACE, MPI_UINT64_T, MPI_SUM };
void MPI_Comm_rank(MPI_Comm, int* rank) { *rank = 0; }
void MPI_Comm_size(MPI_Comm, int* size) { *size = 1; }
void MPI_Comm_dup(MPI_Comm from, MPI_Comm* to) { *to = from; }
void MPI_Allreduce(int, void*, int, int, int, MPI_Comm) {}
int main() {
  const int64_t rows = 1, columns = 2, first_row = 0, own_rows = 1, steps = 3;
  std::vector<float> weight = {0, 0}, part = {5, 6};
  std::string schedule_json = "{}";
  const auto train_one_step = [&] { ++weight[0]; };
  A_RUN
  READING
  std::cout << row[0];
  state = sk::State();
  RANKS
}
"""


def run(*command, cwd=None, status=0, **variables):
    environment = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"} | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def foreign_libraries(binary, prefix):
    """What the loader takes from outside `prefix`, but for what every Linux has."""
    lines = (line.split() for line in run("ldd", binary).splitlines())
    return [
        words[0]
        for words in lines
        if not SYSTEM_LIBRARIES.fullmatch(Path(words[0]).name)
        and not Path(words[2]).is_relative_to(prefix)
    ]


def exported(library):
    return run("nm", "--dynamic", "--defined-only", "--demangle", "-j", library).splitlines()


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("make", "dist", f"DIST={folder}", cwd=ROOT)
    return folder


@pytest.fixture
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


def unpacked(dist, folder):
    """The sources as the sdist has them, so that a build shows it to be complete."""
    (file,) = dist.glob("*.tar.gz")
    run("tar", "-xf", file, "-C", folder)
    return folder / file.name.removesuffix(".tar.gz")


def test_the_sdist_has_only_files_of_the_repository(dist, tmp_path):
    sources = unpacked(dist, tmp_path)
    files = {str(file.relative_to(sources)) for file in sources.rglob("*") if file.is_file()}
    known = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    assert files - set(known.splitlines()) == {"PKG-INFO"}
    assert {file.name for file in sources.iterdir()} == {
        *("CMakeLists.txt", "PKG-INFO", "README.md", "pyproject.toml"),
        *("cmake", "docs", "examples", "guides", "include", "python", "src"),
    }


def test_the_wheel_has_a_true_tag_and_the_notices(wheel):
    audit = json.loads(run("auditwheel", "show", "--json", wheel))
    assert audit["overall_tag"].startswith("manylinux_")
    abi = "cp312-abi3" if sys.version_info >= (3, 12) else f"cp3{sys.version_info.minor}"
    assert wheel.name.endswith(f"-{abi}-{audit['overall_tag']}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        notices = {Path(name).stem: archive.read(name) for name in names if "/licenses/" in name}
    assert notices.keys() >= BUILT_IN | {"nanobind", "robin_map"}
    assert all(b"Copyright" in text for text in notices.values())
    # What auditwheel adds to a wheel has no notice.
    assert not [name for name in names if re.search(r"^shardkeep\.libs/|\.(h|a|cmake|pyc)$", name)]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_installs_it_and_it_works_with_and_without_a_framework(origin, dist, wheel, tmp_path):
    prefix = tmp_path / "environment"
    python, program = prefix / "bin/python", prefix / "bin/shardkeep"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    if origin == "wheel":
        run(*install, wheel)
    else:
        sources = unpacked(dist, tmp_path)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in ("init", "add .", "commit -m sources"):
            run(*git, *command.split(), cwd=sources)
        install += ["-Cbuild-dir=build/git", "-Ccmake.define.SHARDKEEP_WERROR=ON"]
        run(*install, f"git+file://{sources}", TMPDIR=tmp_path, CCACHE_BASEDIR=tmp_path)
        shutil.rmtree(sources)

    (packages,) = prefix.glob("lib/*/site-packages")
    (extension,) = packages.glob("shardkeep/_core*.so")
    for binary in (extension, program, packages / "shardkeep/bin/shardkeep"):
        assert foreign_libraries(binary, prefix) == []
    assert not [name for name in exported(extension) if re.match("re2::|fmt::|libdeflate", name)]
    assert run(python, "-c", NO_FRAMEWORK, cwd=tmp_path).startswith(f"[0 1 2] {prefix}")
    assert program.read_bytes().startswith(b"\x7fELF"), "it would start Python"
    run(program, "verify", "plain", cwd=tmp_path)

    # A plain path brings in torch, and not the development install, which has a hook of its own.
    (packages / "torch.pth").write_text(str(Path(sys.modules["torch"].__file__).parents[1]))
    assert run(python, "-c", TRAIN, cwd=tmp_path).split() == ["0", "2", "0"]
    run(program, "convert", "resumed", "all.safetensors", cwd=tmp_path)
    run(program, "diff", "unbroken", "resumed", cwd=tmp_path)
    converted = sk.open(tmp_path / "all.safetensors")["model/weight"][...]
    assert np.array_equal(converted, sk.open(tmp_path / "unbroken")["model/weight"][...])
    run(program, "diff", "unbroken", "resumed/step-000000002", cwd=tmp_path, status=1)


@pytest.fixture(scope="module")
def package(dist, tmp_path_factory):
    """The CMake package, moved after it was installed, with its sources and its build gone."""
    folder = tmp_path_factory.mktemp("package")
    sources = unpacked(dist, folder)
    build = sources / "build/package"
    options = ["-GNinja", "-DSHARDKEEP_WERROR=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    # By the name that pip's build calls it, or the cache would take it for another compiler.
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX").split()[0]
    run("cmake", "-S", sources, "-B", build, *options, CXX=compiler)
    run("cmake", "--build", build, CCACHE_BASEDIR=sources)
    run("cmake", "--install", build, "--prefix", folder / "installed")
    shutil.rmtree(sources)
    return (folder / "installed").rename(folder / "moved")


def test_the_cmake_package_needs_and_shows_nothing_of_other_libraries(package):
    headers = "".join(header.read_text() for header in package.glob("include/shardkeep/*"))
    included = re.findall("#include (.*)", headers)
    assert included
    assert [name for name in included if not re.fullmatch(r'<\w+>|"shardkeep/.*', name)] == []
    (library,) = package.glob("lib*/libshardkeep.so")
    assert all("shardkeep::v1::" in name for name in exported(library))
    assert foreign_libraries(library, package) == []
    assert foreign_libraries(package / "bin/shardkeep", package) == []
    assert {file.stem for file in package.glob("share/doc/shardkeep/licenses/*")} >= BUILT_IN


def test_the_cpp_example_builds_against_the_package_and_resumes(package, tmp_path):
    shutil.copytree(ROOT / "examples/cpp", tmp_path / "examples/cpp")
    build, crash, resume = block("docs/cpp.md", "cmake -S examples/cpp").lines
    commands = run("sh", "-c", build.replace("=DIR", f"={package}"), cwd=tmp_path, VERBOSE="1")
    assert "libshardkeep.so" in commands
    assert not re.search(r"(-l|/lib)(fmt|re2|deflate)", commands)
    train, path = tmp_path / "build/example/train", tmp_path / "runs/line"

    # With nothing on the PATH, the library finds its agent, without which step 150 would be lost.
    output = run(*crash.split(), cwd=tmp_path, status=-signal.SIGKILL, PATH="")
    assert output == "starting after step 0\n"
    output = run(*resume.split(), cwd=tmp_path, PATH="")
    assert output == "starting after step 150\nstep 300: y = 2x + 1\n"
    run(package / "bin/shardkeep", "verify", path, PATH="")

    # Each language loads what the other has saved.
    state = {"model": {"line": np.zeros(2, np.float32)}, "learning_rate": None}
    sk.load(path, state)
    assert (state["model"]["line"], state["learning_rate"]) == (pytest.approx([2, 1], 1e-4), 0.1)
    state["model"]["line"][:] = (5, 7)
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(400, state)
    assert run(train, path, "400") == "starting after step 400\nstep 400: y = 5x + 7\n"


def test_the_blocks_of_the_cpp_page_run(package, tmp_path):
    project = "cmake_minimum_required(VERSION 3.28)\nproject(page CXX)\n"
    project += "add_executable(train page.cpp)\n" + block("docs/cpp.md", "find_package(").text
    (tmp_path / "CMakeLists.txt").write_text(project)
    program = AROUND_THE_BLOCKS.replace("A_RUN", block("docs/cpp.md", "run.restore").text)
    program = program.replace("READING", block("docs/cpp.md", "checkpoint.read").text)
    program = program.replace("RANKS", block("docs/cpp.md", "MpiGroup").text)
    (tmp_path / "page.cpp").write_text(program)
    run("cmake", "-B", "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={package}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    embedding = np.arange(50 * 768, dtype=np.float32).reshape(50, 768)
    sk.save(tmp_path / "runs/zero3", {"model": {"wte.weight": embedding}})
    assert run("build/train", cwd=tmp_path) == f"model/wte.weight\n{42 * 768}"
    assert sk.open(tmp_path / "runs/mine")["model/weight"][...].tolist() == [[3, 0]]
    assert sk.open(tmp_path / "runs/one")["model/weight"][...].tolist() == [[5, 6]]
