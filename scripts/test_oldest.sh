#!/usr/bin/env bash
# `test_oldest.sh NAME [ARGUMENT...]` runs a framework's tests under its oldest release, which
# `setup.sh oldest NAME` has installed. The arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# `lacks` has the tests that need what the release itself does not have, or cannot do on a CPU.
no_averaging='fatal3 or a_longer_run_finishes or zero1-data'
no_takeover='checkpoint[ddp'
case $1 in
torch)
  files=(state sharding optimizers partitioned own_modules data transformers lightning)
  lacks="$no_averaging or fsdp2 or sharded or every_placement or uneven_tensor_parallelism
    or load_it[old1 or load_it[old2 or several_models_with or 4_then_2_then_3 or diverged
    or extra_state_hooks or list_of_optimizers or named_parameters_need or its_kind_of_weight_decay
    or another_model_or_shape or has_no_position or train_sampling_strategy
    or trainers_own_checkpoint"
  ;;
transformers) files=(transformers trainer_strategies) lacks="train_sampling_strategy or $no_takeover" ;;
accelerate)
  files=(accelerate transformers)
  lacks='fsdp2 or sharded or other_ranks or 4_then_2_then_3 or diverged or zero2-per_step
    or zero2-True or accelerates_own[zero'
  ;;
peft) files=(trainer_strategies bitsandbytes) lacks="not lora or $no_takeover" ;;
deepspeed)
  files=(deepspeed_engine trainer_strategies)
  lacks='muon or pipelines or 0-fp16 or 2-fp16 or 3-bf16'
  ;;
lightning) files=(lightning lightning_strategies) lacks="$no_averaging or fsdp_root-frozen" ;;
esac

own=$PWD/.venv/oldest/$1
files=("${files[@]/#/tests/python/test_}")
PATH=$own/bin:$PATH PYTHONPATH=$own PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  exec python -m pytest -q "${files[@]/%/.py}" -k "not (${lacks//$'\n'/})" "${@:2}"
