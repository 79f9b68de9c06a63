#!/usr/bin/env bash
# Installs what is missing: `setup.sh build` for compiling, with the virtual environment;
# `setup.sh paddlenlp` for PaddleNLP's environment; `setup.sh s3` for an S3 server;
# `setup.sh lint` for clang-format and clang-tidy; `setup.sh clang` for the sanitizers and libFuzzer;
# `setup.sh aarch64` for a cross compiler, its libraries and qemu; `setup.sh python3.12` for the
# Python that builds the GPU kit's wheel; `setup.sh oldest NAME` for a framework's oldest release;
# `setup.sh megatron` for the environment of the newest Megatron.
set -euo pipefail
cd "$(dirname "$0")/.."

install_debian_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so these or their like must be there already: $*"
    return
  fi
  local missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${missing[@]}" >/dev/null
}

make_environment() {
  local python=${PYTHON:-python3}
  "$python" -c 'import ensurepip' 2>/dev/null || install_debian_packages python3-venv
  [[ -f $("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    install_debian_packages python3-dev
  [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
  .venv/bin/pip install -qq --no-compile --constraint requirements-dev.txt cmake nanobind ninja
}

make_paddlenlp_environment() {
  local own=.venv/paddlenlp site='import sysconfig; print(sysconfig.get_path("purelib"))'
  .venv/bin/python -m venv --without-pip $own
  echo "import site; site.addsitedir('$(.venv/bin/python -c "$site")')" \
    >"$($own/bin/python -c "$site")/main.pth"
  $own/bin/python -m pip install -qq --no-warn-conflicts --no-compile -r requirements-paddlenlp.txt
  $own/bin/python -m pip install -qq --no-deps --no-compile paddlenlp==3.0.0b4
  $own/bin/python -m pip install -qq --no-deps --no-compile --upgrade --target .venv/paddle-3.1 \
    -r requirements-auto-trainer.txt
}

# Packages that must stay out of the main environment. A test puts one of these folders on its path.
install_other_releases() {
  local install=(.venv/bin/pip install -qq --no-compile --no-deps --upgrade --target)
  "${install[@]}" .venv/older transformers==4.57.6 peft==0.17.1 huggingface_hub==0.36.0 \
    tokenizers==0.22.1 datasets==4.1.1 torchao==0.13.0
  # The index has torchvision only for CUDA, and transformers would fail on importing that.
  "${install[@]}" .venv/timm timm==1.0.32 torchvision==0.28.0
}

# The oldest release of a framework that Shardkeep accepts, as a requirement.
oldest() {
  .venv/bin/python -c "from shardkeep._frameworks.versions import OLDEST; print('$1==' + OLDEST['$1'])"
}

# The pinned frameworks need a newer PyTorch, so this one gets an environment of its own, with links
# to the build.
make_oldest_torch_environment() {
  local own=$1 python site
  command -v micromamba >/dev/null ||
    { echo "The oldest PyTorch comes from conda-forge: install micromamba" >&2 && exit 1; }
  python=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
  site=lib/python$python/site-packages
  micromamba create -q -y -p "$own" --override-channels -c conda-forge "python=$python" pip \
    "py$(oldest torch)=cpu_generic*" >/dev/null
  "$own/bin/python" -m pip install -qq --no-compile "$(oldest transformers)" "$(oldest accelerate)" \
    "$(oldest peft)" "$(oldest lightning)" torchdata \
    $(grep -E '^(hypothesis|ml_dtypes|pytest|xxhash)==' requirements-dev.txt)
  ln -s "$PWD/.venv/$site"/*shardkeep* "$own/$site"
  ln -s "$PWD/.venv/bin/shardkeep" "$own/bin"
}

# Every other framework goes into a folder that comes first on the path.
install_oldest() {
  local own=$PWD/.venv/oldest/$1 packages
  rm -rf "$own"
  packages=("$(oldest "$1")")
  case $1 in
  torch)
    make_oldest_torch_environment "$own"
    return
    ;;
  lightning) packages+=("pytorch-$(oldest lightning)") ;;
  transformers | peft)
    packages=("$(oldest transformers)" "$(oldest peft)" huggingface_hub==0.36.0 tokenizers==0.22.1
      datasets==4.1.1 torchao==0.13.0)
    ;;
  esac
  DS_ACCELERATOR=cpu .venv/bin/pip install -qq --no-compile --no-deps --no-build-isolation \
    --target "$own" "${packages[@]}"
}

install_s3_server() {
  [[ -x .venv/bin/weed ]] && return
  if ! command -v micromamba >/dev/null; then
    command -v weed >/dev/null && return
    echo "The tests of S3 need SeaweedFS: install micromamba, or put weed on the PATH" >&2
    exit 1
  fi
  echo "Installing SeaweedFS into .venv"
  micromamba create -q -y -p "$PWD/.venv/seaweedfs" --override-channels -c conda-forge \
    seaweedfs=4.18 >/dev/null
  ln -sf ../seaweedfs/bin/weed .venv/bin/weed
}

make_python_312_environment() {
  local own=$PWD/.venv/python3.12
  if [[ ! -x $own/bin/python ]]; then
    if python3.12 -c '' 2>/dev/null; then
      python3.12 -m venv "$own"
    elif command -v micromamba >/dev/null; then
      micromamba create -q -y -p "$own" --override-channels -c conda-forge python=3.12 pip >/dev/null
    else
      echo "The kit needs Python 3.12: put python3.12 on the PATH, or install micromamba" >&2
      exit 1
    fi
  fi
  "$own/bin/python" -m pip install -qq --constraint requirements-dev.txt nanobind scikit-build-core
}

make_megatron_environment() {
  local own=$PWD/.venv/megatron
  command -v micromamba >/dev/null ||
    { echo "The newest Megatron's Python and PyTorch come from conda-forge: install micromamba" >&2 && exit 1; }
  [[ -x $own/bin/python ]] ||
    micromamba create -q -y -p "$own" --override-channels -c conda-forge python=3.12 pip \
      "py$(grep '^torch==' requirements-dev.txt)=cpu_generic*" >/dev/null
  "$own/bin/python" -m pip install -qq --no-compile --no-deps -r requirements-newest-megatron.txt
  "$own/bin/python" -m pip install -qq --no-compile --no-warn-conflicts \
    --constraint requirements-dev.txt --constraint requirements-frameworks.txt hypothesis ml_dtypes \
    nanobind omegaconf pytest safetensors scikit-build-core transformers xxhash
}

# Debian's arm64 packages are only unpacked, so that the system gets no second architecture.
unpack_aarch64_libraries() {
  local root=$PWD/.venv/aarch64
  [[ -f $root/ready ]] && return
  echo "Unpacking libraries for aarch64 into .venv"
  rm -rf "$root"
  mkdir -p "$root/apt/lists/partial"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State::Lists=$root/apt/lists" -o "Dir::Cache=$root/apt" -o Dir::State::status=/dev/null
    -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  (cd "$root/apt" && "${apt[@]}" download libdeflate-dev libgmock-dev libgtest-dev libxxhash-dev \
    libfmt-dev libre2-dev '?name(^libfmt[0-9]+$) !?virtual' '?name(^libre2-[0-9]+$) !?virtual')
  for package in "$root"/apt/*.deb; do dpkg-deb --extract "$package" "$root"; done
  rm -rf "$root/apt"
  touch "$root/ready"
}

case ${1:-} in
build)
  install_debian_packages g++ ccache libbenchmark-dev libcli11-dev libdeflate-dev libfmt-dev \
    libgmock-dev libgtest-dev libre2-dev libxxhash-dev nlohmann-json3-dev iproute2
  make_environment
  ;;
releases) install_other_releases ;;
oldest) install_oldest "$2" ;;
paddlenlp) make_paddlenlp_environment ;;
s3) install_s3_server ;;
python3.12) make_python_312_environment ;;
megatron) make_megatron_environment ;;
lint) install_debian_packages clang-format-19 clang-tidy-22 ;;
clang) install_debian_packages clang-22 libclang-rt-22-dev ;;
aarch64)
  install_debian_packages g++-aarch64-linux-gnu qemu-user
  unpack_aarch64_libraries
  ;;
*)
  echo "usage: $0 build|releases|oldest NAME|paddlenlp|s3|python3.12|megatron|lint|clang|aarch64" >&2
  exit 2
  ;;
esac
