"""Checkpointing before TRL's real SFTTrainer."""

import pytest
import tokenizers
import transformers
from resuming import check_resumed, launch

from shardkeep.transformers import Checkpointing

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def tokenizer_of():
    words = {word: n for n, word in enumerate(["<end>", *map(str, range(99))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


@pytest.fixture(scope="module")
def train():
    import datasets
    import trl
    import with_deepspeed  # noqa: F401  Takes seconds, which each rank would spend.
    import with_transformers as real

    class Watched(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            self.watch.batch()
            loss = super().compute_loss(model, inputs, *arguments, **options)
            self.watch.note(self.state.global_step, inputs["input_ids"].tolist(), loss.item())
            return loss

    class Ours(Checkpointing, Watched):
        pass

    def work(watch, path, seed, ours=True, zero=None, lora=False):
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.01}
        options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
        options |= {"deepspeed": zero and real.zero_config(zero, False), "save_steps": 4}
        data = datasets.Dataset.from_dict({"text": [f"{n} {n % 2} 7" for n in range(24)]})
        adapter = real.peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = real.model_of(0 if lora else seed)
        transformers.set_seed(seed)
        trainer = (Ours if ours else Watched)(
            model,
            trl.SFTConfig(str(path), **options),
            train_dataset=data,
            processing_class=tokenizer_of(),
            peft_config=adapter if lora else None,
        )
        trainer.watch = watch
        trainer.train()
        return real.state_of(trainer.model_wrapped, trainer.optimizer)

    return work


@pytest.mark.parametrize("options", [{}, {"zero": 2}, {"zero": 3, "lora": True}], ids=str)
def test_a_run_that_is_killed_in_each_epoch_ends_bit_equal_to_trls_own(train, tmp_path, options):
    unbroken = launch(2, train, tmp_path / "own", 1, ours=False, **options)
    for seed, batch in enumerate(fatal := (4, 6), 1):
        launch(2, train, tmp_path / "run", seed, fatal=batch, **options)
    check_resumed(launch(2, train, tmp_path / "run", 9, **options), unbroken, fatal)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final").encode("7") == [8]
