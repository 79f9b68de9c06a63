#!/usr/bin/env bash
# `./run` runs the tests and the benchmarks of the GPU. `./run COMMAND...` runs that command instead,
# with the kit's packages. They go into .venv beside this file, which falls back on python3's own.
set -uo pipefail
cd "$(dirname "$0")" || exit

install() {
  local python=${PYTHON:-python3} site='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$python" -m venv --without-pip .venv &&
    "$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
      >"$(.venv/bin/python -c "$site")/machine.pth" &&
    .venv/bin/python -m pip install -qq --no-index --no-deps --no-compile --ignore-installed \
      wheels/*.whl &&
    mkdir -p build && touch .venv/ready
}

[[ -f .venv/ready ]] || install || exit
export PATH=$PWD/.venv/bin:$PATH PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE
(($#)) && exec "$@"

status=0
python -c 'import torch; print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name())' \
  2>/dev/null && has_gpu=1 || has_gpu=0
((has_gpu)) || echo "There is no GPU, so the tests and the benchmark use the stand-in for one."
shardkeep doctor build || status=1
python -m pytest -q --numprocesses $((($(nproc) + 2) / 3)) @GPU_TESTS@ || status=1
if ((has_gpu)); then
  python bench/device.py || status=1
  python bench/training.py --device cuda || status=1
else
  python bench/device.py --device standin --workload gpt2 --rounds 3 --no-peers || status=1
fi
((status)) && outcome=FAILED || outcome=Passed
((has_gpu)) || outcome+=" on the stand-in"
echo "$outcome in $((SECONDS / 60)) min $((SECONDS % 60)) s"
exit $status
