"""The models of transformers in the real Trainer and in DeepSpeed, going in and out."""

import pytest
import torch
import transformers
from helpers import cli, differing, run_ranks
from small_models import logits_of, on_meta, small_model, stored_in, tensors_of

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

MOE = "Qwen3MoeForCausalLM"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(kind, folder, seed, resume=None, **more):
    """In a process of its own, since Accelerate's state is global."""

    def work(_):
        torch.distributed.destroy_process_group()
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "report_to": []}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **options)
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(128).reshape(32, 4)]
        trainer = kind(small_model(MOE, seed), arguments, train_dataset=rows, **more)
        trainer.train(resume)
        return tensors_of(trainer.model)

    return run_ranks(1, work)[0]


def test_a_mixture_of_experts_goes_on_from_the_trainers_own_checkpoint():
    from shardkeep.transformers import Trainer

    unbroken = trained(transformers.Trainer, "own", 0)
    assert not differing(trained(Trainer, "run", 1, "own/checkpoint-2"), unbroken)
    new = on_meta(small_model(MOE))
    sk.load("own/checkpoint-4", {"model": new})
    assert not differing(tensors_of(new), unbroken)


def test_a_step_in_mid_run_exports_the_trainers_files(tmp_path):
    import tokenizers

    from shardkeep.transformers import Trainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "é": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.chat_template = "{{ messages[0].content }} b"
    trained(transformers.Trainer, "own", 0, processing_class=tokenizer)
    trained(Trainer, "run", 0, processing_class=tokenizer)
    cli("convert", "run/shardkeep/step-000000002", "out", "--to", "hf", asks=False)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "own/checkpoint-2"))
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported.apply_chat_template([{"content": "é"}], return_dict=False) == [1, 2]


def _start_and_save_under_zero(rank, stage, name):
    import with_deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    with_deepspeed.join()
    config = with_deepspeed.config_for(stage, "fp32")
    own = getattr(transformers, name).config_class.from_pretrained("hub")
    _partitions_new_models = HfDeepSpeedConfig(config)
    model = getattr(transformers, name)._from_config(own)
    engine = with_deepspeed.start(model, model.parameters(), config)
    sk.load("hub", {"engine": engine}, only="model")
    sk.save("run", {"engine": engine})


@pytest.mark.parametrize(("stage", "name"), [(2, MOE), (3, "LlavaForConditionalGeneration")])
def test_deepspeed_starts_from_a_folder_and_exports_it(stage, name, tmp_path):
    (model := small_model(name)).save_pretrained("hub")
    run_ranks(2, _start_and_save_under_zero, stage, name)
    assert "not checked" not in cli("convert", "run", "out", "--to", "hf", asks=False)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "hub"))
    assert torch.equal(logits_of(type(model).from_pretrained("out")), logits_of(model))
